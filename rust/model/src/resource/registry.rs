//! The types and dispatch macros that are generated from `list_resource_kinds!`.

use bytes::Bytes;

use super::{Invalid, RegisteredKind, ResourceKind, ResourceLookup};
use crate::feature::FeatureLevel;
use crate::name::MapKind;

/// Evaluates an expression with a type alias bound to the kind of a [`Collection`].
///
/// The expression is compiled once for each kind, so it may use any trait that all kinds implement,
/// including one of the calling crate.
///
/// ```text
/// let noun = dispatch_kind!(collection, K => K::NOUN);
/// let reply = dispatch_kind!(collection, K => put_resource::<K>(request)?);
/// ```
#[macro_export]
macro_rules! dispatch_kind {
    ($collection:expr, $alias:ident => $body:expr) => {
        $crate::list_resource_kinds!(match_collection $collection, $alias, $body)
    };
}

/// Evaluates an expression with a variable bound to the typed value inside a [`Resource`], which
/// may be owned or borrowed. As with [`dispatch_kind!`], it is compiled once for each kind.
///
/// ```text
/// let bytes = dispatch_resource!(&resource, value => ResourceKind::encode(value));
/// ```
#[macro_export]
macro_rules! dispatch_resource {
    ($resource:expr, $value:ident => $body:expr) => {
        $crate::list_resource_kinds!(match_resource $resource, $value, $body)
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! match_collection {
    (($collection:expr, $alias:ident, $body:expr) $($variant:ident = $id:tt => $kind:ident,)*) => {
        match $collection {
            $($crate::resource::Collection::$variant => {
                type $alias = $crate::resource::$kind;
                $body
            })*
        }
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! match_resource {
    (($resource:expr, $value:ident, $body:expr) $($variant:ident = $id:tt => $kind:ident,)*) => {
        match $resource {
            $($crate::resource::Resource::$kind($value) => $body,)*
        }
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! define_resource_types {
    (() $($variant:ident = $id:tt => $kind:ident,)*) => {
        /// Identifies a [`ResourceKind`] at run time.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, prost::Enumeration)]
        #[repr(i32)]
        pub enum Collection {
            $($variant = $id,)*
        }

        /// A resource of any kind.
        #[derive(Clone, Debug, PartialEq)]
        pub enum Resource {
            $($kind(super::$kind),)*
        }

        impl Collection {
            /// Every collection, in order of id.
            pub const ALL: [Self; [$($id),*].len()] = [$(Self::$variant),*];
        }

        impl Resource {
            pub fn collection(&self) -> Collection {
                match self {
                    $(Self::$kind(_) => Collection::$variant,)*
                }
            }
        }

        $(
            const _: () = assert!(
                Collection::ALL[$id] as usize == $id,
                "collection ids must count up from 0",
            );

            impl From<super::$kind> for Resource {
                fn from(value: super::$kind) -> Self {
                    Self::$kind(value)
                }
            }

            impl RegisteredKind for super::$kind {
                const COLLECTION: Collection = Collection::$variant;

                fn from_resource(resource: &Resource) -> Option<&Self> {
                    match resource {
                        Resource::$kind(value) => Some(value),
                        _ => None,
                    }
                }
            }
        )*
    };
}

crate::list_resource_kinds!(define_resource_types);

/// Each method returns the [`ResourceKind`] constant of the same name.
impl Collection {
    /// Every collection, after its dependencies. Create resources in this order, and delete them in
    /// the reverse order.
    pub const DEPENDENCY_ORDER: [Self; Self::ALL.len()] = {
        let (mut order, mut length) = (Self::ALL, 0);
        append_in_dependency_order(&Self::ALL, &mut order, &mut length);
        order
    };

    pub const fn noun(self) -> &'static str {
        dispatch_kind!(self, K => K::NOUN)
    }

    pub const fn url_segment(self) -> &'static str {
        dispatch_kind!(self, K => K::URL_SEGMENT)
    }

    pub const fn export_key(self) -> &'static str {
        dispatch_kind!(self, K => K::EXPORT_KEY)
    }

    pub const fn name_form(self) -> MapKind {
        dispatch_kind!(self, K => K::NAME_FORM)
    }

    pub const fn parent(self) -> Option<Self> {
        dispatch_kind!(self, K => K::PARENT)
    }

    pub const fn dependencies(self) -> &'static [Self] {
        dispatch_kind!(self, K => K::DEPENDENCIES)
    }
}

/// A depth-first topological sort into `order[..length]`. A cycle is a compile error.
const fn append_in_dependency_order(
    mut collections: &[Collection],
    order: &mut [Collection],
    length: &mut usize,
) {
    while let [collection, rest @ ..] = collections {
        append_in_dependency_order(collection.dependencies(), order, length);
        let mut index = 0;
        while index < *length && order[index] as i32 != *collection as i32 {
            index += 1;
        }
        if index == *length {
            order[index] = *collection;
            *length += 1;
        }
        collections = rest;
    }
}

/// Each method dispatches to the [`ResourceKind`] method of the same name.
impl Resource {
    pub fn encode(&self) -> Bytes {
        dispatch_resource!(self, value => ResourceKind::encode(value))
    }

    pub fn decode(collection: Collection, bytes: &Bytes) -> Option<Self> {
        dispatch_kind!(collection, K => K::decode(bytes).map(Self::from))
    }

    pub fn normalize(&mut self) -> Result<(), Invalid> {
        dispatch_resource!(self, value => value.normalize())
    }

    pub fn references(&self) -> Vec<(Collection, &str)> {
        dispatch_resource!(self, value => value.references())
    }

    pub fn required_feature_level(&self) -> FeatureLevel {
        dispatch_resource!(self, value => value.required_feature_level())
    }

    pub(crate) fn check_constraints(
        &self,
        name: &str,
        previous: Option<&Self>,
        resources: &impl ResourceLookup,
    ) -> Result<(), String> {
        dispatch_resource!(self, value => {
            let previous = previous.and_then(RegisteredKind::from_resource);
            value.check_constraints(name, previous, resources)
        })
    }

    pub(crate) fn keeps_epoch(&self, previous: &Self) -> bool {
        dispatch_resource!(self, value => {
            RegisteredKind::from_resource(previous).is_some_and(|previous| value.keeps_epoch(previous))
        })
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::Collection::{self, *};

    #[test]
    fn each_collection_follows_its_dependencies() {
        let order = Collection::DEPENDENCY_ORDER;
        assert!(order.into_iter().sorted().eq(Collection::ALL));
        for (index, collection) in order.into_iter().enumerate() {
            let parent = collection.parent();
            let mut required = collection.dependencies().iter().chain(&parent);
            assert!(required.all(|dependency| order[..index].contains(dependency)));
        }
    }

    #[test]
    fn dependency_order_keeps_the_key_order_of_an_export() {
        let expected = [Connectors, Objects, PageSets, Applications, Certificates];
        let order = Collection::DEPENDENCY_ORDER.into_iter();
        assert!(order.filter(|it| expected.contains(it)).eq(expected));
    }

    #[test]
    fn external_names_are_unique() {
        for get_name in [
            Collection::noun,
            Collection::url_segment,
            Collection::export_key,
        ] {
            assert!(Collection::ALL.into_iter().map(get_name).all_unique());
        }
    }
}
