use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use proptest::prelude::*;
use waypost_shm::{Board, Full, Key, Reader, Shelf, Space, Stamp, Writer};

type Model = BTreeMap<(Space, Vec<u8>), Vec<u8>>;

fn open(dir: &Path) -> (Writer, Reader) {
    let board = Arc::new(Board::open(dir).unwrap());
    (
        Writer::new(board.clone(), Shelf::Routes),
        Reader::new(board, Shelf::Routes, drop),
    )
}

fn site(name: &str) -> Key<'_> {
    Key {
        space: Space::SITE,
        name: name.as_bytes(),
    }
}

fn stamp(generation: u64) -> Stamp {
    Stamp {
        generation,
        ..Stamp::default()
    }
}

fn rebuild(writer: &mut Writer, generation: u64, model: &Model) {
    let list = |put: &mut dyn FnMut(Key<'_>, &[u8])| {
        model.iter().for_each(|((space, name), value)| {
            put(
                Key {
                    space: *space,
                    name,
                },
                value,
            )
        });
    };
    writer.rebuild(stamp(generation), list).unwrap();
}

/// Sets one key as the owner does: in place, or else by rebuilding.
fn set(writer: &mut Writer, model: &mut Model, key: Key<'_>, value: Option<&[u8]>) {
    match value {
        Some(value) => model.insert((key.space, key.name.into()), value.into()),
        None => model.remove(&(key.space, key.name.into())),
    };
    if writer
        .update(stamp(0), |table| table.put(key, value))
        .is_err()
    {
        rebuild(writer, 0, model);
    }
}

fn bytes_used(dir: &Path) -> u64 {
    dir.read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().metadata().unwrap().blocks() * 512)
        .sum()
}

#[test]
fn a_view_keeps_its_generation_while_the_writer_goes_on() {
    let dir = tempfile::tempdir().unwrap();
    let (mut writer, mut reader) = open(dir.path());
    assert!(reader.view().is_none());
    let mut model = Model::new();
    set(&mut writer, &mut model, site("a"), Some(b"1"));
    let view = reader.view().unwrap();
    set(&mut writer, &mut model, site("a"), Some(b"2"));
    set(&mut writer, &mut model, site("a"), None);
    set(&mut writer, &mut model, site("b"), Some(b"3"));
    rebuild(&mut writer, 9, &model);
    assert_eq!(
        (view.get(site("a")), view.get(site("b"))),
        (Some(&b"1"[..]), None)
    );
    let view = reader.view().unwrap();
    assert_eq!(
        (view.get(site("a")), view.get(site("b"))),
        (None, Some(&b"3"[..]))
    );
    assert_eq!(view.stamp(), stamp(9));
    writer.withdraw().unwrap();
    assert!(reader.view().is_none());
}

#[test]
fn an_abandoned_update_is_never_seen_or_built_upon() {
    let dir = tempfile::tempdir().unwrap();
    let (mut writer, mut reader) = open(dir.path());
    rebuild(&mut writer, 1, &Model::new());
    assert_eq!(open(dir.path()).0.stamp(), Some(stamp(1)));
    let abandoned = writer.update(stamp(2), |table| {
        table.put(site("a"), Some(b"1")).and(Err(Full))
    });
    assert_eq!(abandoned, Err(Full));
    assert_eq!(open(dir.path()).0.update(stamp(3), |_| Ok(())), Err(Full));
    assert_eq!(reader.view().unwrap().get(site("a")), None);
}

#[test]
fn it_grows_without_evicting_and_reuses_space_under_churn() {
    let dir = tempfile::tempdir().unwrap();
    let (mut writer, mut reader) = open(dir.path());
    let mut model = Model::new();
    let name = |number: usize| format!("tenant-{number}");
    let mut peak = 0;
    for number in 0..400_000 {
        set(
            &mut writer,
            &mut model,
            site(&name(number)),
            Some(b"...10.20.30.40"),
        );
        if let Some(old) = number.checked_sub(20_000) {
            set(&mut writer, &mut model, site(&name(old)), None);
        }
        if number % 1000 == 0 {
            peak = peak.max(bytes_used(dir.path()));
        }
    }
    let view = reader.view().unwrap();
    assert!((0..400_000).all(|n| view.get(site(&name(n))).is_some() == (n >= 380_000)));
    assert!(peak < 20_000 * 72, "{peak} bytes");
}

#[test]
fn keys_in_extended_spaces_do_not_collide() {
    let dir = tempfile::tempdir().unwrap();
    let (mut writer, mut reader) = open(dir.path());
    let mut model = Model::new();
    // The slot has the bytes of "abc" followed by the id of the first extended space.
    model.insert((Space::PURGED_URL, b"abc\x08".into()), b"purged".into());
    for id in 0..12 {
        for name in [&b""[..], b"ab", b"abc", b"abc\x08", b"ab\0", &[b'a'; 254]] {
            let key = Key {
                space: Space::from_collection_id(id),
                name,
            };
            set(&mut writer, &mut model, key, Some(&[&[id], name].concat()));
        }
    }
    let deleted = Key {
        space: Space::from_collection_id(6),
        name: b"abc",
    };
    set(&mut writer, &mut model, deleted, None);
    let view = reader.view().unwrap();
    let entries = view
        .entries()
        .map(|(key, value)| ((key.space, key.name.to_vec()), value.to_vec()));
    assert_eq!(entries.collect::<Model>(), model);
    for ((space, name), value) in &model {
        assert_eq!(
            view.get(Key {
                space: *space,
                name
            }),
            Some(&value[..])
        );
    }
    assert_eq!(view.get(deleted), None);
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(64))]

    #[test]
    fn behaves_as_a_map_across_writers(
        steps in prop::collection::vec(
            (any::<bool>(), "[ab]{0,3}", prop::option::of((any::<u8>(), 0..40_000usize)), 0..10),
            1..80,
        ),
    ) {
        let dir = tempfile::tempdir().unwrap();
        let (mut writer, mut reader) = open(dir.path());
        let mut model = Model::new();
        let key = |is_site: bool, name| Key { space: if is_site { Space::SITE } else { Space::DOMAIN }, name };
        for (is_site, name, value, dice) in &steps {
            if *dice == 0 {
                writer = open(dir.path()).0;
            }
            let value = value.map(|(byte, length)| vec![byte; length]);
            set(&mut writer, &mut model, key(*is_site, name.as_bytes()), value.as_deref());
            let view = reader.view().unwrap();
            let listed = view.entries().map(|(key, value)| ((key.space, key.name.to_vec()), value.to_vec()));
            assert!(listed.collect::<Model>() == model);
            for (is_site, name, ..) in &steps {
                let key = key(*is_site, name.as_bytes());
                assert_eq!(view.get(key), model.get(&(key.space, key.name.into())).map(|v| &v[..]));
            }
        }
    }
}
