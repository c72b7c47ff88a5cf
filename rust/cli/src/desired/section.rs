//! The sections of a state file, and the state as the API exports it.

use std::collections::BTreeMap;

use anyhow::Result;
use reqwest::header::HeaderValue;
use serde_json::Value;
use waypost_model::name::MapKind;
use waypost_model::resource::Collection;

use crate::client::{Client, percent_encode};
use crate::output;

/// One top-level table of a state file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Section {
    Resources(Collection),
    Routes(MapKind),
}

impl Section {
    /// Each section follows those that its entries may reference.
    pub fn iter() -> impl Iterator<Item = Self> {
        let resources = Collection::DEPENDENCY_ORDER.map(Self::Resources);
        resources.into_iter().chain(MapKind::ALL.map(Self::Routes))
    }

    /// Its key in a state file, and in the API's export.
    pub fn key(self) -> &'static str {
        match self {
            Self::Resources(collection) => collection.export_key(),
            Self::Routes(MapKind::Sites) => "sites",
            Self::Routes(MapKind::Domains) => "domains",
        }
    }

    pub fn noun(self) -> &'static str {
        match self {
            Self::Resources(collection) => collection.noun(),
            Self::Routes(kind) => kind.noun(),
        }
    }

    pub fn name_form(self) -> MapKind {
        match self {
            Self::Resources(collection) => collection.name_form(),
            Self::Routes(kind) => kind,
        }
    }

    /// The collection that owns its entries, whose names are then `parent/path`.
    pub fn parent(self) -> Option<Collection> {
        match self {
            Self::Resources(collection) => collection.parent(),
            Self::Routes(_) => None,
        }
    }

    fn url_segment(self) -> &'static str {
        match self {
            Self::Resources(collection) => collection.url_segment(),
            Self::Routes(_) => self.key(),
        }
    }

    /// The API path of a section that has no parent.
    pub fn path(self) -> String {
        format!("/v1/{}", self.url_segment())
    }

    /// The API path of the entry `name`, which is in canonical form.
    pub fn entry_path(self, name: &str) -> String {
        match self.parent().zip(name.split_once('/')) {
            Some((parent, (parent_name, path))) => {
                let parent_path = Self::Resources(parent).entry_path(parent_name);
                format!(
                    "{parent_path}/{}/{}",
                    self.url_segment(),
                    percent_encode(path)
                )
            }
            None => format!("{}/{name}", self.path()),
        }
    }
}

pub type Entries = BTreeMap<String, Value>;

/// Everything that the credential may read.
#[derive(Default)]
pub struct Export {
    sections: BTreeMap<String, Entries>,
    pub etag: Option<HeaderValue>,
    pub generation: u64,
}

impl Export {
    pub fn read(client: &Client) -> Result<Self> {
        output::with_spinner("Reading the cluster's state", || {
            let response = client.send_get("/v1/export")?;
            Ok(Self {
                etag: Some(response.get_etag()?),
                generation: response.get_generation()?,
                sections: response.read_json()?,
            })
        })
    }

    /// Reads only `sections`, which must be resource collections. Its generation is the oldest one
    /// read.
    pub fn read_sections(client: &Client, sections: &[Section]) -> Result<Self> {
        let (mut export, mut generations) = (Self::default(), Vec::new());
        for section in sections {
            let response = client.send_get(&section.path())?;
            generations.push(response.get_generation()?);
            export
                .sections
                .insert(section.key().into(), response.read_json()?);
        }
        export.generation = generations.into_iter().min().unwrap_or_default();
        Ok(export)
    }

    /// Removes `active` from every address, and returns each connector that has a drained one.
    pub fn remove_active_flags(&mut self) -> Vec<String> {
        let connectors = self.sections.get_mut(Collection::Connectors.export_key());
        let mut drained_connectors = Vec::new();
        for (name, connector) in connectors.into_iter().flatten() {
            let addresses = connector["addresses"].as_array_mut().into_iter().flatten();
            let flags = addresses.filter_map(|address| address.as_object_mut()?.remove("active"));
            if flags.filter(|active| *active == false).count() > 0 {
                drained_connectors.push(name.clone());
            }
        }
        drained_connectors
    }

    pub fn entries(&self, section: Section) -> &Entries {
        static EMPTY: Entries = Entries::new();
        self.sections.get(section.key()).unwrap_or(&EMPTY)
    }
}

/// TOML has no null, and the API treats an absent field as null.
pub fn strip_nulls(value: &Value) -> Value {
    match value {
        Value::Array(elements) => elements.iter().map(strip_nulls).collect(),
        Value::Object(fields) => {
            let present = fields.iter().filter(|(_, value)| !value.is_null());
            present
                .map(|(key, value)| (key.clone(), strip_nulls(value)))
                .collect()
        }
        other => other.clone(),
    }
}
