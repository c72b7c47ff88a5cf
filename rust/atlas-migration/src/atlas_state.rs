//! Reads what Atlas's daemon stored: a checkpoint, and a log of the writes that followed it.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use serde::Deserialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value};
use waypost_cluster::ImportRank;
use waypost_model::json::{for_each_entry, strip_bom};
use waypost_model::message::truncate_middle;
use waypost_node::files::ignore_not_found;

const MAP_KEYS: [&str; 3] = ["sites", "domains", "blocks"];
const CHECKPOINT_KEYS: [&str; 6] = [
    "term",
    "voted_for",
    "generation",
    "mutation_term",
    "operation_id",
    "state",
];
const RECORD_KEYS: [&str; 6] = [
    "generation",
    "mutation_term",
    "operation_id",
    "kind",
    "key",
    "value",
];

#[derive(Default, Deserialize)]
struct Checkpoint {
    generation: Option<u64>,
    mutation_term: Option<u64>,
    operation_id: Option<String>,
    state: Option<Box<RawValue>>,
}

/// The maps of a checkpoint, which are under `state` or at the top level.
#[derive(Default, Deserialize)]
struct CheckpointMaps {
    sites: Option<Box<RawValue>>,
    domains: Option<Box<RawValue>>,
    blocks: Option<Box<RawValue>>,
}

/// A write in the log. It deletes `key` unless its line also has a `value`.
#[derive(Deserialize)]
struct LogRecord {
    generation: u64,
    mutation_term: Option<u64>,
    kind: String,
    key: String,
}

#[derive(Default)]
pub struct AtlasMap {
    source_path: PathBuf,
    checkpoint_json: Option<Box<RawValue>>,
    /// The last logged value of each key, or `None` for a deletion.
    logged_values: BTreeMap<String, Option<Box<RawValue>>>,
}

#[derive(Default)]
pub struct AtlasState {
    pub generation: u64,
    mutation_term: u64,
    has_generation_gap: bool,
    pub sites: AtlasMap,
    pub domains: AtlasMap,
    pub blocks: AtlasMap,
    /// Whatever the files hold that is not in the three maps, each with the reason.
    pub skipped: Vec<String>,
}

impl AtlasMap {
    fn new(source_path: &Path, checkpoint_json: Option<Box<RawValue>>) -> Self {
        Self {
            source_path: source_path.into(),
            checkpoint_json,
            logged_values: BTreeMap::new(),
        }
    }

    /// Calls `callback` with each entry that remains after the log's writes, and its key as stored.
    pub fn for_each_entry(&self, mut callback: impl FnMut(&str, &RawValue)) -> Result<()> {
        let json = self.checkpoint_json.as_deref().map_or("{}", RawValue::get);
        for_each_entry(json.as_bytes(), |key, value| {
            if !self.logged_values.contains_key(key) {
                callback(key, value);
            }
        })
        .with_context(|| self.source_path.display().to_string())?;
        for (key, value) in &self.logged_values {
            if let Some(value) = value {
                callback(key, value);
            }
        }
        Ok(())
    }
}

impl AtlasState {
    /// Returns `None` if there is no checkpoint, flat map or log.
    pub fn read(checkpoint_path: &Path) -> Result<Option<Self>> {
        let mut state = Self::default();
        let checkpoint = read_json_object(checkpoint_path)?;
        let operation_id = match &checkpoint {
            Some(json) => state
                .load_checkpoint(checkpoint_path, json)
                .with_context(|| checkpoint_path.display().to_string())?,
            None => state.load_flat_maps(checkpoint_path).map(|()| None)?,
        };
        let operation_id = operation_id.filter(|id| !id.is_empty());
        let mut log_path = checkpoint_path.to_owned();
        log_path.as_mut_os_string().push(format!(
            ".{}-{}.log",
            state.generation,
            operation_id.as_deref().unwrap_or("none")
        ));
        let log = ignore_not_found(fs::read(&log_path))
            .with_context(|| log_path.display().to_string())?;
        if let Some(log) = &log {
            state.replay_log(&get_file_name(&log_path), log);
        }
        state.list_stale_logs(checkpoint_path, &log_path);
        let has_files = checkpoint.is_some()
            || log.is_some()
            || state.sites.checkpoint_json.is_some()
            || state.domains.checkpoint_json.is_some()
            || !state.skipped.is_empty();
        Ok(has_files.then_some(state))
    }

    /// A log that lacks a write ranks below another node's complete copy of it.
    pub fn get_rank(&self) -> ImportRank {
        ImportRank {
            mutation_term: self.mutation_term,
            generation: self.generation - u64::from(self.has_generation_gap),
        }
    }

    /// Returns the checkpoint's `operation_id`.
    fn load_checkpoint(&mut self, path: &Path, json: &RawValue) -> Result<Option<String>> {
        let checkpoint: Checkpoint = serde_json::from_str(json.get())?;
        let nested_json = checkpoint.state.as_deref().map_or("{}", RawValue::get);
        let file_name = get_file_name(path);
        let mut list_unknown_keys = |json: &str, prefix: &str, known_keys: &[&str]| {
            for_each_entry(json.as_bytes(), |key, value| {
                if !MAP_KEYS.contains(&key) && !known_keys.contains(&key) {
                    self.skipped.push(format!(
                        "{file_name}: \"{prefix}{key}\" = {}: unknown key",
                        truncate_middle(value.get())
                    ));
                }
            })
        };
        list_unknown_keys(json.get(), "", &CHECKPOINT_KEYS)?;
        list_unknown_keys(nested_json, "state.", &[]).context("state")?;

        let nested: CheckpointMaps = serde_json::from_str(nested_json).context("state")?;
        let top_level: CheckpointMaps = serde_json::from_str(json.get())?;
        let mut select_map = |key: &str, nested: Option<Box<RawValue>>, top_level| {
            if let (Some(_), Some(json)) = (&nested, Option::as_deref(&top_level)) {
                self.skipped.push(format!(
                    "{file_name}: {key:?} = {}: \"state.{key}\" takes precedence",
                    truncate_middle(RawValue::get(json))
                ));
            }
            AtlasMap::new(path, nested.or(top_level))
        };
        self.sites = select_map("sites", nested.sites, top_level.sites);
        self.domains = select_map("domains", nested.domains, top_level.domains);
        self.blocks = select_map("blocks", nested.blocks, top_level.blocks);
        self.generation = checkpoint.generation.unwrap_or(0);
        self.mutation_term = checkpoint.mutation_term.unwrap_or(0);
        Ok(checkpoint.operation_id)
    }

    fn load_flat_maps(&mut self, checkpoint_path: &Path) -> Result<()> {
        let read_map = |file_name: &str| {
            let path = checkpoint_path.with_file_name(file_name);
            read_json_object(&path).map(|json| AtlasMap::new(&path, json))
        };
        self.sites = read_map("map.json")?;
        self.domains = read_map("domains-http-map.json")?;
        Ok(())
    }

    fn replay_log(&mut self, file_name: &str, log: &[u8]) {
        for (index, line) in log.split_inclusive(|&byte| byte == b'\n').enumerate() {
            let json = strip_bom(line).trim_ascii_end();
            if json.is_empty() {
                continue;
            }
            let reasons = if line.ends_with(b"\n") {
                self.apply_line(json)
                    .unwrap_or_else(|error| vec![format!("malformed line: {error}")])
            } else {
                vec!["it has no newline, so Atlas never acknowledged it".into()]
            };
            self.skipped.extend(reasons.into_iter().map(|reason| {
                let text = truncate_middle(&String::from_utf8_lossy(json));
                format!("{file_name} line {}: {text}: {reason}", index + 1)
            }));
        }
    }

    /// Returns a reason for each thing that is skipped in the line, or is missing before it.
    fn apply_line(&mut self, json: &[u8]) -> serde_json::Result<Vec<String>> {
        let fields: Map<String, Value> = serde_json::from_slice(json)?;
        if fields.contains_key("voted_for") {
            return Ok(Vec::new());
        }
        let record = LogRecord::deserialize(&fields)?;
        let previous = self.generation;
        if record.generation <= previous {
            return Ok(vec![format!("its generation is not above {previous}")]);
        }
        let mut reasons = Vec::new();
        if record.generation - previous > 1 {
            self.has_generation_gap = true;
            reasons.push(format!(
                "generations {} to {} are missing before this line",
                previous + 1,
                record.generation - 1
            ));
        }
        self.generation = record.generation;
        self.mutation_term = record.mutation_term.unwrap_or(self.mutation_term);
        let map = match record.kind.as_str() {
            "sites" => &mut self.sites,
            "domains" => &mut self.domains,
            "blocks" => &mut self.blocks,
            kind => {
                reasons.push(format!("unknown kind {kind:?}"));
                return Ok(reasons);
            }
        };
        let value = fields.get("value").map(to_raw_value).transpose()?;
        map.logged_values.insert(record.key, value);
        let unknown_keys = fields
            .keys()
            .filter(|key| !RECORD_KEYS.contains(&key.as_str()));
        reasons.extend(unknown_keys.map(|key| format!("applied without its unknown key {key:?}")));
        Ok(reasons)
    }

    fn list_stale_logs(&mut self, checkpoint_path: &Path, log_path: &Path) {
        let prefix = format!("{}.", get_file_name(checkpoint_path));
        let current_name = get_file_name(log_path);
        // A directory that cannot be listed must not stop a node that has nothing to import.
        let entries = fs::read_dir(checkpoint_path.with_file_name("."));
        let stale_names = (entries.into_iter().flatten().flatten())
            .map(|entry| get_file_name(&entry.path()))
            .filter(|name| name.starts_with(&prefix) && name.ends_with(".log"))
            .filter(|name| *name != current_name);
        self.skipped.extend(stale_names.sorted().map(|name| {
            format!("{name}: stale log, since the checkpoint continues in {current_name}")
        }));
    }
}

fn get_file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().display().to_string()
}

fn read_json_object(path: &Path) -> Result<Option<Box<RawValue>>> {
    let read = || {
        let Some(bytes) = ignore_not_found(fs::read(path))? else {
            return Ok(None);
        };
        let json = strip_bom(&bytes);
        ensure!(json.starts_with(b"{"), "it is not a JSON object");
        Ok(Some(serde_json::from_slice(json)?))
    };
    read().with_context(|| path.display().to_string())
}
