//! Nodes of different versions. An older version is the same replica with a lower feature level,
//! and stops when its applier encounters data above that level.

use waypost_cluster::ReplicaError;
use waypost_model::command::{Command, Operation};
use waypost_model::feature::FeatureLevel;
use waypost_model::resource::{Collection, Resource};

use crate::World;
use crate::failure::require;

/// A command that needs feature level 1.
pub fn build_feature_command() -> Command {
    let set = |collection, json: &'static str| {
        let resource = Resource::decode(collection, &json.into()).expect("a valid resource");
        Operation::set_resource("files", &resource)
    };
    let application =
        r#"{"rules":[{"path_prefix":"/","connector":"files","cache":{"ignore_cookies":true}}]}"#;
    Command {
        operations: vec![
            set(Collection::Connectors, r#"{"type":"storage"}"#),
            set(Collection::Applications, application),
        ],
        ..Command::default()
    }
}

impl World {
    /// Installs a version of feature level `level` on `node`, and reloads it.
    pub fn install_version(&mut self, node: usize, level: FeatureLevel) {
        log::info!("n{node} is given feature level {level}");
        let is_too_late =
            (0..self.nodes.len()).any(|n| self.get_status(n).used_feature_level > level);
        let host = &mut self.nodes[node];
        (host.feature_level, host.is_outdated) = (level, host.is_outdated || is_too_late);
        self.reload_node(node);
    }

    /// Begins a write that needs feature level 1, and returns its site.
    pub fn write_feature(&mut self, node: usize) -> String {
        self.begin_command(node, build_feature_command())
    }

    /// The message of the 409 that the write of `site` got, if it got one.
    pub fn get_unsupported_message(&self, site: &str) -> Option<&str> {
        let write = self.clients.writes.iter().rfind(|it| it.site == site)?;
        write.unsupported_message.as_deref()
    }

    /// Fails, as an older version does, if `used_level` is above the node's `supported_level`.
    pub(crate) fn check_version(
        &self,
        node: usize,
        supported_level: FeatureLevel,
        used_level: FeatureLevel,
    ) -> Result<(), ReplicaError> {
        if used_level <= supported_level {
            return Ok(());
        }
        require!(
            Available,
            self.nodes[node].is_outdated,
            "n{node} has feature level {supported_level}, and was sent level {used_level}"
        );
        Err(ReplicaError::NewerVersion(format!(
            "data of feature level {used_level}"
        )))
    }
}
