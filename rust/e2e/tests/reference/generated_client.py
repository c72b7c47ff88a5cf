"""Usage: generated_client.py URL PASSWORD. Calls a node through its generated client."""

import sys
from importlib import import_module
from io import BytesIO

from waypost_client import AuthenticatedClient, models
from waypost_client.api.applications import get_application, purge, put_application
from waypost_client.api.changes import batch, export, get_history, revert, rollback
from waypost_client.api.connectors import get_connectors, get_object, put_connector, put_object
from waypost_client.api.health import cluster_status, healthz, readyz
from waypost_client.api.page_sets import put_page_set
from waypost_client.types import File

url, password = sys.argv[1:]
client = AuthenticatedClient(url, password, raise_on_unexpected_status=True)


def exercise_map(noun, name, mapping):
    def call_operation(operation, *arguments, client=client, **body):
        module = import_module(f"waypost_client.api.{noun}s.{operation}")
        return module.sync_detailed(*arguments, client=client, **body)

    full_map = getattr(models, f"Replace{noun.title()}sBody").from_dict({"old": "127.0.0.2"})
    replaced = call_operation(f"replace_{noun}s", body=full_map)
    assert replaced.parsed == models.MapReplaced(synced=True, entries=1), replaced

    patched = call_operation(f"patch_{noun}", name, body=models.AddressUpdate(address="0::1"))
    assert patched.parsed == mapping(**{noun: name}, address="::1"), patched
    assert call_operation(f"get_{noun}", name).parsed == patched.parsed
    assert call_operation(f"delete_{noun}", "old").status_code == 204
    assert call_operation(f"get_{noun}s").parsed.to_dict() == {name: "::1"}
    assert isinstance(call_operation(f"get_{noun}", "old").parsed, models.ErrorMessage)

    rejected = call_operation(f"patch_{noun}", name, body=models.AddressUpdate(address="nowhere"))
    assert isinstance(rejected.parsed, models.HTTPValidationError), rejected
    (violation,) = rejected.parsed.detail
    assert (violation.type_, violation.loc) == ("value_error", ["body", "address"]), violation

    invalid_client = AuthenticatedClient(url, "wrong")
    assert call_operation(f"get_{noun}s", client=invalid_client).parsed.detail == "unauthorized"


exercise_map("site", "erp", models.SiteMapping)
exercise_map("domain", "www.example.com", models.DomainMapping)
assert healthz.sync_detailed(client=client).status_code == 204
assert readyz.sync_detailed(client=client).status_code == 204
assert cluster_status.sync(client=client).generation == 6

standby = models.ConnectorAddress(address="127.0.0.1", server_role=models.ServerRole.BACKUP)
pool = models.Connector(addresses=[standby], connection_timeout=0.5)
stored = put_connector.sync("origin", client=client, body=pool)
assert (stored.addresses[0].http_port, stored.connection_timeout) == (80, 0.5), stored
assert put_connector.sync("origin", client=client, body=stored) == stored
assert get_connectors.sync(client=client)["origin"] == stored
pool.method = models.BalancingMethod.IP_HASH
assert put_connector.sync("origin", client=client, body=pool).detail[0].code == 28005

put_connector.sync("pages", client=client, body=models.Connector.from_dict({"type": "storage"}))
assert put_object.sync("pages", "a/b.html", client=client, body=File(BytesIO(b"down"))).size == 4
assert get_object.sync("pages", "a/b.html", client=client).payload.read() == b"down"
pages = models.PageSet([models.Page(502, "pages", "/a/b.html")])
assert put_page_set.sync("down", client=client, body=pages).pages[0].ttl == 300
shop = models.Application([models.Rule("/", connector="origin", cache=True)], page_set="down")
stored = put_application.sync("shop", client=client, body=shop)
assert stored.rules[0].cache.max_age == 60, stored
assert get_application.sync("shop", client=client) == stored
assert purge.sync(client=client, body=models.PurgeRequest(hosts=["www.example.com"])).hosts == 1

read = export.sync_detailed(client=client)
delete = models.BatchRequest([models.BatchOperation("DELETE", "/v1/sites/erp")])
applied = batch.sync(client=client, body=delete, if_match=read.headers["ETag"])
assert batch.sync_detailed(client=client, body=delete, if_match="old").status_code == 412
(entry,) = get_history.sync(client=client, limit=1).entries
assert entry.changes == [models.Change(resource="/v1/sites/erp", before="::1", after=None)], entry
rollback.sync(client=client, body=models.RollbackRequest(applied.generation - 1))
assert export.sync(client=client) == read.parsed
reverted = revert.sync(client=client, body=models.RevertRequest(applied.generation + 1))
assert reverted.reverted == applied.generation + 1, reverted
