//! Imports the routes of Atlas's daemon, which Waypost replaces. Its files are never modified.

mod atlas_state;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use aws_lc_rs::digest::{SHA256, digest};
use itertools::Itertools;
use serde_json::value::RawValue;
use waypost_cluster::{BootstrapState, Disk, StateDirectory, has_state_files};
use waypost_config::Config;
use waypost_model::json::parse_json_string;
use waypost_model::name::{MapKind, Name};
use waypost_model::routes::{PackedRoutes, RoutePacker};
use waypost_model::state::{ROUTES_MAX, State};
use waypost_model::target::Target;
use waypost_node::bootstrap;
use waypost_node::files::{ignore_not_found, write_state_file};
use waypost_platform::log_buffer::sanitize_line;

use self::atlas_state::{AtlasMap, AtlasState};

const LOG_LINES_MAX: usize = 4000;

/// Atlas's routes in canonical form, and a description of each entry that cannot be imported.
pub struct Import {
    bootstrap_state: BootstrapState,
    skipped_entries: Vec<String>,
}

pub fn get_marker_path(config: &Config) -> PathBuf {
    config.import_path.with_added_extension("imported")
}

/// Returns the marker's line that distinguishes the imported `snapshot` from any other.
fn format_fingerprint(snapshot: &[u8]) -> String {
    let digest = digest(&SHA256, snapshot);
    format!("SHA-256: {:02x}\n", digest.as_ref().iter().format(""))
}

fn is_import_pending(config: &Config) -> io::Result<bool> {
    let directory = &config.local.state_dir;
    if bootstrap::read_staged_state(config)
        .is_ok_and(|staged| staged.is_some_and(|state| state.is_backup()))
    {
        return Ok(false);
    }
    let marker = ignore_not_found(fs::read(get_marker_path(config)))?;
    let Some(marker) = marker else {
        return Ok(
            ignore_not_found(has_state_files(&StateDirectory(directory.clone())))? != Some(true),
        );
    };
    // An imported snapshot that no owner has loaded is from a failed start. Atlas's daemon may have
    // accepted writes since.
    let mut names = ignore_not_found(StateDirectory(directory.clone()).list())?.unwrap_or_default();
    names.retain(|name| !bootstrap::is_bootstrap_file(name));
    Ok(match names.as_slice() {
        [name] => String::from_utf8_lossy(&marker)
            .contains(&format_fingerprint(&fs::read(directory.join(name))?)),
        _ => false,
    })
}

/// Returns what the next start or reload would import, if anything. It writes nothing.
pub fn plan_import(config: &Config) -> Result<Option<Import>> {
    let is_pending = is_import_pending(config).with_context(|| {
        let (state, marker) = (config.local.state_dir.display(), get_marker_path(config));
        format!("cannot read {state} or {}", marker.display())
    })?;
    if !is_pending {
        return Ok(None);
    }
    convert_atlas_state(config).context(
        "cannot import the old daemon's routes (repair the file, or copy another node's checkpoint and log here)",
    )
}

fn convert_atlas_state(config: &Config) -> Result<Option<Import>> {
    let Some(atlas_state) = AtlasState::read(&config.import_path)? else {
        return Ok(None);
    };
    let mut skipped_entries = atlas_state.skipped.clone();
    let mut pack = |kind: MapKind, map: &AtlasMap| {
        normalize_routes(config, kind, map, &mut skipped_entries)
            .with_context(|| format!("the {}s", kind.noun()))
    };
    let sites = pack(MapKind::Sites, &atlas_state.sites)?;
    let domains = pack(MapKind::Domains, &atlas_state.domains)?;
    atlas_state
        .blocks
        .for_each_entry(|client, value| {
            skipped_entries.push(format!(
                "block {client:?} = {value}: blocks are not supported"
            ));
        })
        .context("the blocks")?;
    let (state, rank) = (
        State::new(atlas_state.generation, sites, domains),
        atlas_state.get_rank(),
    );
    ensure!(
        state.route_count() <= ROUTES_MAX,
        "it has {} routes, and the limit is {ROUTES_MAX}",
        state.route_count()
    );
    Ok(Some(Import {
        bootstrap_state: BootstrapState { state, rank },
        skipped_entries: skipped_entries
            .iter()
            .map(|entry| sanitize_line(entry))
            .collect(),
    }))
}

impl Import {
    pub fn format_summary(&self) -> String {
        format!(
            "{} sites and {} domains at generation {}, leaving out {} entries",
            self.bootstrap_state.state.routes(MapKind::Sites).count(),
            self.bootstrap_state.state.routes(MapKind::Domains).count(),
            self.bootstrap_state.state.generation(),
            self.skipped_entries.len(),
        )
    }

    /// Each entry that cannot be imported, and why.
    pub fn skipped_entries(&self) -> &[String] {
        &self.skipped_entries
    }
}

pub fn run_import(config: &Config) -> Result<()> {
    let Some(import) = plan_import(config)? else {
        return Ok(());
    };
    let (summary, skipped_entries) = (import.format_summary(), import.skipped_entries);
    // In this order, a crash between two steps makes the node import again.
    bootstrap::stage_state(config, &import.bootstrap_state)?;
    let (snapshot, bytes) = bootstrap::write_snapshot(config, &import.bootstrap_state)?;
    let marker = get_marker_path(config);
    let record = format!(
        "Waypost imported {summary}.\nWhile this file exists it does not import again.\n{}\n{}\n",
        format_fingerprint(&bytes),
        skipped_entries.join("\n")
    );
    if let Err(error) = write_state_file(&marker, record.as_bytes(), 0o600) {
        fs::remove_file(snapshot).ok();
        bootstrap::remove_files(config).ok();
        return Err(error).with_context(|| format!("cannot write {}", marker.display()));
    }
    log::warn!("imported {summary}; see {}", marker.display());
    // Several entries share a line if necessary, since the log buffer is bounded.
    for entries in skipped_entries.chunks(skipped_entries.len().div_ceil(LOG_LINES_MAX).max(1)) {
        log::warn!("not imported: {}", entries.join("; "));
    }
    Ok(())
}

fn parse_route(
    config: &Config,
    kind: MapKind,
    key: &str,
    value: &RawValue,
) -> Result<(String, Target)> {
    let name = Name::parse(kind, key)?;
    if let Some(reason) = config.zone.get_reservation_reason(kind, &name) {
        anyhow::bail!("the name is reserved: {reason}");
    }
    let text = parse_json_string(value).context("the target is not a string")?;
    ensure!(
        !text.starts_with("http://") && !text.starts_with("https://"),
        "redirect targets are not supported"
    );
    let target = Target::parse(kind, &text)?;
    ensure!(
        matches!(target, Target::Address { .. } | Target::Unavailable),
        "the target does not exist"
    );
    Ok((name.into_string(), target))
}

fn normalize_routes(
    config: &Config,
    kind: MapKind,
    map: &AtlasMap,
    skipped_entries: &mut Vec<String>,
) -> Result<PackedRoutes> {
    let mut skip_entry = |key: &str, value: String, reason: &str| {
        skipped_entries.push(format!("{} {key:?} = {value}: {reason}", kind.noun()));
    };
    let mut routes = BTreeMap::<String, (String, Target)>::new();
    map.for_each_entry(|key, value| {
        match parse_route(config, kind, key, value) {
            Err(reason) => skip_entry(key, value.to_string(), &reason.to_string()),
            Ok((name, target)) => {
                let mut duplicate = (key.to_owned(), target);
                let selected = routes
                    .entry(name.clone())
                    .or_insert_with(|| duplicate.clone());
                // Of two spellings of a name, clients reached the canonical one.
                if key == name {
                    std::mem::swap(selected, &mut duplicate);
                }
                if selected.1 != duplicate.1 {
                    skip_entry(
                        &duplicate.0,
                        format!("\"{}\"", duplicate.1),
                        &format!("{:?} is the same name", selected.0),
                    );
                }
            }
        }
    })?;
    let mut packer = RoutePacker::default();
    for (name, (_, target)) in &routes {
        packer.push(&Name::parse(kind, name)?, target);
    }
    Ok(packer.finish().expect("the names are distinct"))
}
