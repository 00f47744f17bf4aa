//! Prints the catalogue as C, one macro call for each declaration, for the lab's `layouts` scenario.
//!
//! Linux's and rdma-core's headers cannot share a translation unit, so each call is guarded by the
//! name of the one that it belongs to. Offsets and widths are in bits, from a structure's first.

use mlx5::catalogue::{self, Constants, Counterpart, Field, Layout, Shape, Source};

fn main() {
    let mut layouts: Vec<_> = catalogue::layouts().collect();
    layouts.sort_by_key(|layout| layout.name);
    for layout in layouts {
        guarded(layout.source, || print_layout(layout));
    }

    let mut groups: Vec<_> = catalogue::constants().collect();
    groups.sort_by_key(|group| group.name);
    for group in groups {
        guarded(group.source, || print_constants(group));
    }
}

fn guarded(source: Source, print: impl FnOnce()) {
    println!("#ifdef {}", if source == Source::RdmaCore { "FOR_RDMA_CORE" } else { "FOR_LINUX" });
    print();
    println!("#endif");
}

fn print_layout(layout: &Layout) {
    // The C type, and the bits for which one of its bytes stands.
    let structure = match layout.source {
        Source::Ifc => format!("struct mlx5_ifc_{}_bits, 1", layout.outside),
        Source::Linux | Source::RdmaCore => format!("struct {}, 8", layout.outside),
    };
    let name = format!("{}::LEN", layout.name);
    match layout.outside {
        "" => println!("ABSENT({name:?}, \"the headers have no such structure\")"),
        _ => println!("LENGTH({name:?}, {structure}, {})", layout.len * 8),
    }
    for field in layout.fields {
        print_field(&format!("{}::{}", layout.name, field.name), &structure, field);
    }
}

fn print_field(name: &str, structure: &str, field: &Field) {
    let (check, offset, width) = match field.shape {
        Shape::bits(bits) => {
            let (high, low) = (bits.high as usize, bits.low as usize);
            ("FIELD", bits.offset * 8 + 31 - high, high - low + 1)
        }
        Shape::quad(quad) => ("FIELD", quad.offset * 8, 64),
        Shape::span(span) => ("FIELD", span.offset * 8, span.len * 8),
        Shape::list(list) => ("LIST", list.offset * 8, list.stride * 8),
    };
    let (check, counterpart) = match field.counterpart {
        Counterpart::SameName => (check, format!("{structure}, {}", field.name.to_lowercase())),
        Counterpart::Named(member) => (check, format!("{structure}, {member}")),
        Counterpart::Within(member) if matches!(field.shape, Shape::list(_)) => {
            ("LIST_WITHIN", format!("{structure}, {member}"))
        }
        Counterpart::Within(member) => ("WITHIN", format!("{structure}, {member}")),
        Counterpart::Absent(origin) => ("ABSENT_FIELD", format!("{origin:?}")),
    };
    println!("{check}({name:?}, {counterpart}, {offset}, {width})");
}

fn print_constants(group: &Constants) {
    for constant in group.values {
        let name = format!("{}::{}", group.name, constant.name);
        let expression = match constant.counterpart {
            Counterpart::SameName => format!("{}{}", group.prefix, constant.name),
            Counterpart::Named(expression) => expression.to_owned(),
            Counterpart::Within(_) => panic!("{name} is `Within`, which only a field can be"),
            Counterpart::Absent(origin) => {
                println!("ABSENT({name:?}, {origin:?})");
                continue;
            }
        };
        println!("CONSTANT({name:?}, {expression}, {}ull)", constant.value);
    }
}
