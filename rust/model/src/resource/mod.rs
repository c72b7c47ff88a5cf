//! What is stored beside the routes. Each kind is stored with its defaults filled in, so a later
//! change of a default does not affect existing resources.
//!
//! To add a kind, implement [`ResourceKind`] in a new module, export its type here, and add a line
//! to `list_resource_kinds!`. Code that handles every kind uses [`Collection`]'s methods,
//! [`dispatch_kind!`](crate::dispatch_kind) or [`dispatch_resource!`](crate::dispatch_resource), so
//! it either covers the new kind or fails to compile.

mod application;
mod certificate;
mod connector;
mod kind;
mod object;
mod page_set;
mod registry;
mod values;

pub use self::application::{Application, Behavior, Cache, CacheSwitch, Rule};
pub use self::certificate::Certificate;
pub use self::connector::{
    Address, Connector, ConnectorType, HealthCheck, Method, Role, Transport,
};
pub use self::kind::{RegisteredKind, ResourceKind, ResourceLookup};
pub use self::object::{OBJECT_PATH_BYTES_MAX, Object, object_for, served_object};
pub use self::page_set::{Page, PageSet};
pub use self::registry::{Collection, Resource};
pub use self::values::{Invalid, Seconds, Statuses, decode_path};

/// The only list of resource kinds, as `Collection variant = id => type`. It passes the list to
/// the macro `$callback`. Ids are a stored format: append the next one, and never reorder lines.
#[doc(hidden)]
#[macro_export]
macro_rules! list_resource_kinds {
    ($callback:ident $($arguments:tt)*) => {
        $crate::$callback! {
            ($($arguments)*)
            Connectors = 0 => Connector,
            Applications = 1 => Application,
            PageSets = 2 => PageSet,
            Certificates = 3 => Certificate,
            Objects = 4 => Object,
        }
    };
}
