//! The parts of a plan that each message depends on, as constants, so that a loop is compiled once
//! for each kind of traffic and asks no question twice.

use super::plan::{Op, Plan};

pub trait Mode {
    const OP: Op;
    const INLINE: bool;
    const VERIFY: bool;
}

/// A loop that can be compiled for any mode.
pub trait Loop {
    type Output;

    fn run<M: Mode>(self) -> Self::Output;
}

struct Fixed<const OP: usize, const INLINE: bool, const VERIFY: bool>;

impl<const OP: usize, const INLINE: bool, const VERIFY: bool> Mode for Fixed<OP, INLINE, VERIFY> {
    const OP: Op = [Op::Send, Op::Write, Op::Read, Op::Atomic][OP];
    const INLINE: bool = INLINE;
    const VERIFY: bool = VERIFY;
}

/// Runs the version of `work` that was compiled for `plan`.
pub fn specialised<L: Loop>(plan: Plan, work: L) -> L::Output {
    fn by_op<L: Loop, const VERIFY: bool>(plan: Plan, work: L) -> L::Output {
        match (plan.op, plan.is_inline()) {
            (Op::Send, true) => work.run::<Fixed<{ Op::Send as usize }, true, VERIFY>>(),
            (Op::Send, false) => work.run::<Fixed<{ Op::Send as usize }, false, VERIFY>>(),
            (Op::Write, true) => work.run::<Fixed<{ Op::Write as usize }, true, VERIFY>>(),
            (Op::Write, false) => work.run::<Fixed<{ Op::Write as usize }, false, VERIFY>>(),
            (Op::Read, _) => work.run::<Fixed<{ Op::Read as usize }, false, VERIFY>>(),
            (Op::Atomic, _) => work.run::<Fixed<{ Op::Atomic as usize }, false, VERIFY>>(),
        }
    }
    if plan.verify { by_op::<L, true>(plan, work) } else { by_op::<L, false>(plan, work) }
}
