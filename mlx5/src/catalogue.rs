//! Every declaration of this crate, as data, for checking against outside headers.

use crate::{Bits, List, Quad, Span};

/// The headers that declare a counterpart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// Linux's `mlx5_ifc.h`, where a structure has one byte for each bit.
    Ifc,
    /// Linux's other mlx5 headers.
    Linux,
    /// rdma-core's `mlx5dv.h`.
    RdmaCore,
}

/// How a field or constant is found in the outside headers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Counterpart {
    /// By its own name.
    SameName,
    /// As this member, or this C expression.
    Named(&'static str),
    /// As some of the bits of this member, which the header does not divide. A list starts where
    /// the member does, and each item is several of the member's words.
    Within(&'static str),
    /// Not at all; this says where the fact comes from.
    Absent(&'static str),
}

/// The place of a field, by the constructor that declared it.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, non_camel_case_types, reason = "variants are named after constructors")]
pub enum Shape {
    bits(Bits),
    quad(Quad),
    span(Span),
    list(List),
}

/// A declared field.
#[derive(Debug)]
pub struct Field {
    /// Its name here.
    pub name: &'static str,
    /// Its place.
    pub shape: Shape,
    /// Its counterpart.
    pub counterpart: Counterpart,
}

/// A declared structure.
#[derive(Debug)]
pub struct Layout {
    /// Its module's path.
    pub name: &'static str,
    /// Its length in bytes.
    pub len: usize,
    /// The headers that declare its counterpart.
    pub source: Source,
    /// Its name there; empty if the headers have no such structure.
    pub outside: &'static str,
    /// Its fields.
    pub fields: &'static [Field],
}

/// A declared constant.
#[derive(Debug)]
pub struct Constant {
    /// Its name here.
    pub name: &'static str,
    /// Its value.
    pub value: u64,
    /// Its counterpart.
    pub counterpart: Counterpart,
}

/// A declared group of constants.
#[derive(Debug)]
pub struct Constants {
    /// Its module's path.
    pub name: &'static str,
    /// The headers that declare its counterparts.
    pub source: Source,
    /// What their names start with there.
    pub prefix: &'static str,
    /// Its constants.
    pub values: &'static [Constant],
}

inventory::collect!(Layout);
inventory::collect!(Constants);

/// Every structure.
pub fn layouts() -> impl Iterator<Item = &'static Layout> {
    inventory::iter::<Layout>()
}

/// Every group of constants.
pub fn constants() -> impl Iterator<Item = &'static Constants> {
    inventory::iter::<Constants>()
}
