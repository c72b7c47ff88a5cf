"""Registers the API's string formats and PATCH semantics with schemathesis."""

import schemathesis
from hypothesis import strategies as st
from schemathesis.core.failures import AcceptedNegativeData
from schemathesis.specs.openapi import checks


@schemathesis.hook
def before_call(context, case, kwargs):
    """A second guard: a node would contact the addresses in a connector."""
    if (case.method.upper(), case.path) in {
        ("PUT", "/v1/connectors/{name}"),
        ("POST", "/v1/batch"),
    }:
        raise RuntimeError("generated connectors must not be stored")


@schemathesis.hook
def filter_failure(context, failure, case, response):
    """Schemathesis cannot validate our own formats, so what it takes for a bad name may be valid.

    It notices that, unless the request also has an unknown query parameter, which the API ignores.
    """
    if not isinstance(failure, AcceptedNegativeData):
        return True
    mutations = getattr(case.meta.phase.data, "mutations", ())
    violations = {(it.parameter_location.value, *it.keywords) for it in mutations}
    return violations != {("path", "format"), ("query", "additionalProperties")}


# PATCH creates what is absent. No setting says so, short of turning the use-after-free check off.
checks._NON_CREATION_METHODS -= {"patch"}

label = st.from_regex(r"[a-z0-9_-]{1,63}", fullmatch=True)
port = st.integers(1, 65535)
ipv4, ipv6 = st.ip_addresses(v=4), st.ip_addresses(v=6)

schemathesis.openapi.format("site-name", label | st.just("Bücher"))
schemathesis.openapi.format(
    "domain-name",
    st.builds("{}.{}".format, label, st.sampled_from(["example", "Example.COM.", "münchen.test"])),
)
schemathesis.openapi.format("path", st.just("/") | label.map("/{}".format))
schemathesis.openapi.format("object-path", label)
schemathesis.openapi.format("resource-path", label.map("/v1/sites/{}".format))
# A route's address is only stored: no client traffic is sent, so nothing connects to it.
schemathesis.openapi.format(
    "target",
    st.one_of(
        ipv4.map(str),
        ipv6.map(lambda ip: f" {ip.exploded} "),
        st.builds("{}:{}".format, ipv4, port),
        st.builds("[{}]:{}".format, ipv6, port),
    ),
)
