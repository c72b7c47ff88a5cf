//! What an accepted credential may do.

use std::collections::HashSet;

/// A kind of route that a token can be limited to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    Site,
    Domain,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scope {
    Everything,
    Routes(Resource),
    ReadMetrics,
}

/// Limits one resource to certain names.
#[derive(Debug, Default)]
pub(crate) struct Constraint {
    pub prefix: Option<String>,
    pub suffix: Option<String>,
    pub names: HashSet<String>,
}

impl Constraint {
    fn permits(&self, name: &str) -> bool {
        let (prefix, suffix) = (self.prefix.as_deref(), self.suffix.as_deref());
        let matches_pattern = prefix.or(suffix).is_some()
            && prefix.is_none_or(|prefix| name.starts_with(prefix))
            && suffix.is_none_or(|suffix| name.ends_with(suffix));
        matches_pattern || self.names.contains(name)
    }
}

/// The permissions of one accepted credential.
#[derive(Debug)]
pub struct Permissions {
    pub(crate) subject: String,
    pub(crate) expires_at: Option<u64>,
    pub(crate) scopes: Vec<Scope>,
    pub(crate) constraints: Vec<(Resource, Constraint)>,
}

impl Permissions {
    pub(crate) fn for_password(expires_at: Option<u64>) -> Self {
        Self {
            subject: "password".to_owned(),
            expires_at,
            scopes: vec![Scope::Everything],
            constraints: Vec::new(),
        }
    }

    /// True for the password, and for the scope `*` with no constraints.
    pub fn is_unrestricted(&self) -> bool {
        self.has_wildcard_scope() && self.constraints.is_empty()
    }

    pub fn has_wildcard_scope(&self) -> bool {
        self.scopes.contains(&Scope::Everything)
    }

    /// Metrics name connectors and domains, so a constrained `*` is not enough.
    pub fn can_read_metrics(&self) -> bool {
        self.is_unrestricted() || self.scopes.contains(&Scope::ReadMetrics)
    }

    pub fn has_scope(&self, resource: Resource) -> bool {
        self.includes_scope(Scope::Routes(resource))
    }

    pub fn is_constrained(&self, resource: Resource) -> bool {
        self.find_constraint(resource).is_some()
    }

    /// Whether both scope and constraint allow this exact spelling of `name`. Callers must check
    /// both the name as sent and its canonical form.
    pub fn permits(&self, resource: Resource, name: &str) -> bool {
        self.has_scope(resource)
            && self
                .find_constraint(resource)
                .is_none_or(|constraint| constraint.permits(name))
    }

    /// Every permitted name starts with one of these. They are sorted, and none starts with another.
    pub fn list_prefixes(&self, resource: Resource) -> Vec<&str> {
        let mut prefixes = match self.find_constraint(resource) {
            _ if !self.has_scope(resource) => Vec::new(),
            None => vec![""],
            Some(constraint) => {
                let pattern = constraint
                    .prefix
                    .as_deref()
                    .or(constraint.suffix.as_ref().map(|_| ""));
                constraint
                    .names
                    .iter()
                    .map(String::as_str)
                    .chain(pattern)
                    .collect()
            }
        };
        prefixes.sort_unstable();
        prefixes.dedup_by(|later, earlier| later.starts_with(*earlier));
        prefixes
    }

    /// The token's `sub`, or `password`. It is for logs, and grants no permission.
    pub fn subject(&self) -> &str {
        &self.subject
    }

    /// Unix seconds. `None` for the current password.
    pub fn expires_at(&self) -> Option<u64> {
        self.expires_at
    }

    fn includes_scope(&self, scope: Scope) -> bool {
        self.has_wildcard_scope() || self.scopes.contains(&scope)
    }

    fn find_constraint(&self, resource: Resource) -> Option<&Constraint> {
        let found = self.constraints.iter().find(|(kind, _)| *kind == resource);
        found.map(|(_, constraint)| constraint)
    }
}
