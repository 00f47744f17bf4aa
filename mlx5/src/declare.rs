//! The two macros through which every layout and constant is declared.
//!
//! Each declaration says where its counterpart lies in Linux's or rdma-core's headers, and enters
//! the catalogue by being declared.

/// Declares a structure as a module of fields.
///
/// After the length comes the outside structure: `ifc` (`mlx5_ifc.h`, under the same name or the one
/// given), `linux("name")` or `rdma_core("name")`. A field's counterpart has its name in lower case,
/// unless `=>` gives another.
macro_rules! layout {
    (
        $(#[$doc:meta])*
        $name:ident: $len:literal bytes, $source:ident $(($outside:literal))? {
            $($(#[$field_doc:meta])* $field:ident: $shape:ident $place:tt $(=> $how:ident($what:literal))?,)*
        }
    ) => {
        $(#[$doc])*
        #[allow(missing_docs, reason = "fields are named as in the manual")]
        pub mod $name {
            /// The length in bytes, without any trailing list.
            pub const LEN: usize = $len;
            $($(#[$field_doc])* pub const $field: shape!($shape) = $crate::field::$shape $place;)*

            #[cfg(feature = "catalogue")]
            inventory::submit!($crate::catalogue::Layout {
                name: module_path!(),
                len: LEN,
                source: source!($source),
                outside: [$($outside,)? stringify!($name)][0],
                fields: &[$($crate::catalogue::Field {
                    name: stringify!($field),
                    shape: $crate::catalogue::Shape::$shape($field),
                    counterpart: counterpart!($($how($what))?),
                }),*],
            });
        }
    };
}

/// Declares a module of constants. A constant's counterpart is the prefix followed by its name,
/// unless `=>` gives another.
macro_rules! constants {
    (
        $(#[$doc:meta])*
        $name:ident: $type:ty, $source:ident($prefix:literal) {
            $($(#[$constant_doc:meta])* $constant:ident = $value:literal $(=> $how:ident($what:literal))?,)*
        }
    ) => {
        $(#[$doc])*
        #[allow(missing_docs, reason = "constants are named as in the manual")]
        pub mod $name {
            $($(#[$constant_doc])* pub const $constant: $type = $value;)*

            /// The name of the first constant that has this value.
            pub fn name(value: $type) -> Option<&'static str> {
                const ALL: &[($type, &str)] = &[$(($constant, stringify!($constant))),*];
                ALL.iter().find(|known| known.0 == value).map(|known| known.1)
            }

            #[cfg(feature = "catalogue")]
            inventory::submit!($crate::catalogue::Constants {
                name: module_path!(),
                source: source!($source),
                prefix: $prefix,
                values: &[$($crate::catalogue::Constant {
                    name: stringify!($constant),
                    value: $constant as u64,
                    counterpart: counterpart!($($how($what))?),
                }),*],
            });
        }
    };
}

macro_rules! shape {
    (bits) => {
        $crate::Bits
    };
    (quad) => {
        $crate::Quad
    };
    (span) => {
        $crate::Span
    };
    (list) => {
        $crate::List
    };
}

#[cfg(feature = "catalogue")]
macro_rules! source {
    (ifc) => {
        $crate::catalogue::Source::Ifc
    };
    (linux) => {
        $crate::catalogue::Source::Linux
    };
    (rdma_core) => {
        $crate::catalogue::Source::RdmaCore
    };
}

#[cfg(feature = "catalogue")]
macro_rules! counterpart {
    () => {
        $crate::catalogue::Counterpart::SameName
    };
    ($how:ident($what:literal)) => {
        $crate::catalogue::Counterpart::$how($what)
    };
}
