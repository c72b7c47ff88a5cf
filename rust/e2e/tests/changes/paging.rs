//! Pagination and prefix filters of the route maps.

use serde_json::{Map, json};
use waypost_e2e::Cluster;

#[test]
fn next_links_cover_every_name_with_a_prefix() {
    let cluster = Cluster::start(1);
    let node = &cluster.nodes[0];
    let names = ["a", "b", "b-1", "b-2", "b-3", "b-4", "c", "xn--bcher-kva"];
    let sites: Map<_, _> = names
        .iter()
        .map(|name| (name.to_string(), json!("10.0.0.1")))
        .collect();
    node.call_api("PUT", "/v1/sites", sites.into()).expect(200);
    node.set_site("b-0", "-").expect(200);
    let fetch_pages = |query: &str| {
        let (mut path, mut pages) = (format!("/v1/sites?{query}"), Vec::new());
        while !path.is_empty() {
            let response = node.get(&path).expect(200);
            assert_eq!((response.generation(), response.header("ETag")), (2, ""));
            pages.push(
                response
                    .json()
                    .as_object()
                    .unwrap()
                    .keys()
                    .cloned()
                    .collect::<Vec<_>>()
                    .join(" "),
            );
            path = response
                .header("Link")
                .trim_start_matches('<')
                .trim_end_matches(">; rel=\"next\"")
                .into();
        }
        pages
    };
    assert_eq!(
        fetch_pages("prefix=%20B&limit=3"),
        ["b b-0 b-1", "b-2 b-3 b-4"]
    );
    assert_eq!(
        fetch_pages("limit=4"),
        ["a b b-0 b-1", "b-2 b-3 b-4 c", "xn--bcher-kva"]
    );
    assert_eq!(fetch_pages("after=b-35"), ["b-4 c xn--bcher-kva"]);
    assert_eq!(fetch_pages("prefix=a&after=b"), [""]);
    assert_eq!(fetch_pages("prefix=B%C3%BCcher"), ["xn--bcher-kva"]);
    for query in ["limit=0", "limit=-1", "limit=ten", "limit=", "prefx=b"] {
        assert_eq!(
            node.get(&format!("/v1/sites?{query}")).expect(422).json()["detail"][0]["loc"][0],
            "query"
        );
    }
}
