//! What a write changed or would change, and how to undo it.

use anyhow::Result;
use serde::Serialize;
use waypost_api_types::history::{Change, DryRun, History};

use super::changes::{describe_changes, has_effect};
use crate::client::{ApiResponse, Client};
use crate::output::{self, format_count, print_line};

/// A stored value that `apply` keeps, although the file omits it or has a different one.
#[derive(Clone, Serialize)]
pub struct Preserved {
    pub resource: String,
    pub reason: String,
}

/// The output of every command that writes.
#[derive(Default, Serialize)]
pub struct Outcome {
    pub dry_run: bool,
    pub generation: u64,
    pub changes: Vec<Change>,
    pub omitted: usize,
    pub undo: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub preserved: Vec<Preserved>,
    /// Whether `changes` is unknown, because the history has no record of the write.
    #[serde(skip)]
    pub is_history_missing: bool,
}

impl Outcome {
    pub fn from_dry_run(response: ApiResponse) -> Result<Self> {
        let DryRun {
            dry_run,
            generation,
            changes,
        } = response.read_json()?;
        Ok(Self {
            dry_run,
            generation,
            changes,
            ..Self::default()
        })
    }

    /// Unless `dry_run` is set, it reads the write's changes from the history.
    pub fn from_response(client: &Client, response: ApiResponse, dry_run: bool) -> Result<Self> {
        if dry_run {
            return Self::from_dry_run(response);
        }
        let generation = response.get_generation()?;
        // The write has succeeded, so an error from this read is ignored.
        let path = format!("/v1/history?limit=1&brief=true&before={}", generation + 1);
        let history = client.get_json::<History>(&path).ok();
        let history = history.filter(|history| history.oldest_generation < generation);
        let may_revert = history.as_ref().is_some_and(|history| history.may_revert);
        let record = history.and_then(|history| history.entries.into_iter().next());
        let mut outcome = Self {
            generation,
            is_history_missing: record.is_none(),
            ..Self::default()
        };
        if let Some(record) = record.filter(|record| record.entry.generation == generation) {
            let undo = format!("waypost revert {generation}{}", client.flags);
            outcome.undo = (may_revert && has_effect(&record)).then_some(undo);
            (outcome.changes, outcome.omitted) = (record.changes, record.omitted);
        }
        Ok(outcome)
    }

    /// Sets the undo command of a single change to the result of `inverse`. Like a revert, that
    /// command must keep later writes.
    pub fn with_undo_command(
        mut self,
        client: &Client,
        inverse: impl FnOnce(&Change) -> String,
    ) -> Self {
        if let (false, [change]) = (self.dry_run, self.changes.as_slice()) {
            self.undo = Some(format!("waypost {}{}", inverse(change), client.flags));
        }
        self
    }

    pub fn print(&self, json: bool) -> Result<()> {
        self.print_at_most(usize::MAX, json)
    }

    pub fn print_at_most(&self, lines_max: usize, json: bool) -> Result<()> {
        if json {
            return output::print_json(self);
        }
        let (generation, change_count) = (self.generation, self.changes.len() + self.omitted);
        let shown = &self.changes[..self.changes.len().min(lines_max)];
        output::print_lines(describe_changes(shown, change_count - shown.len()))?;
        output::print_lines(self.preserved.iter().map(|Preserved { resource, reason }| {
            format!("= {}  {reason}", resource.trim_start_matches("/v1/"))
        }))?;
        let mut summary = format_count(change_count, "change");
        let delete_count = self
            .changes
            .iter()
            .filter(|change| change.after.is_null())
            .count();
        if change_count > 1 && delete_count > 0 && self.omitted == 0 {
            summary += &format!(", {delete_count} of them deleting");
        }
        match change_count {
            0 if self.is_history_missing => {
                print_line!("Applied as generation {generation}. The history does not show it.")
            }
            0 => print_line!("Nothing differs at generation {generation}."),
            _ if self.dry_run => print_line!("Would make {summary}. Nothing was changed."),
            _ => print_line!("Made {summary}, as generation {generation}."),
        }?;
        self.undo
            .iter()
            .try_for_each(|undo| print_line!("To undo: {undo}"))
    }
}
