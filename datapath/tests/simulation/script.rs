//! What the directed tests share: a short mixed sequence, and ways to play it.

use spinverbs::softhca::{Armed, Fate, PacketRule, QpFault, Traffic};
use spinverbs::{Opcode, QpState, Status};

use crate::work::{Form, LONGEST, MTU, Work};
use crate::world::World;

/// The sides that something is done to: either, and both.
pub const SIDES: [&[usize]; 3] = [&[0], &[1], &[0, 1]];

/// Every opcode and form, in messages of one, two and more packets.
pub fn mixed() -> [Work; 9] {
    [
        Work::new(Opcode::Send, MTU + 1, Form::Inline),
        Work::new(Opcode::Write, 3 * MTU, Form::Gather),
        Work::new(Opcode::FetchAdd, 8, Form::Inline),
        Work::new(Opcode::Read, LONGEST, Form::Gather),
        Work::new(Opcode::WriteWithImmediate, 3 * MTU - 1, Form::Buffer),
        Work::new(Opcode::Send, 0, Form::Inline),
        Work::new(Opcode::CompareSwap, 8, Form::Inline),
        Work { is_fenced: true, ..Work::new(Opcode::Write, 1, Form::Inline) },
        Work::new(Opcode::SendWithImmediate, 3 * MTU, Form::Gather),
    ]
}

/// The request packets of `works`.
pub fn packets(works: &[Work]) -> u32 {
    works.iter().map(Work::packets).sum()
}

impl World {
    /// Posts the mixed sequence at `sides` of every connection.
    pub fn post_mixed(&mut self, sides: &[usize]) {
        for (index, side) in self.ends().filter(|end| sides.contains(&end.1)) {
            self.post(index, side, &mixed());
        }
    }

    pub fn turns(&mut self, count: u32) {
        (0..count).for_each(|_| self.turn());
    }

    /// Applies `fate` to all of a class that arrives at `side`.
    pub fn mistreat(&self, side: usize, traffic: Traffic, fate: Fate) -> Armed {
        self.faults[side].on_packets(PacketRule::new(fate).only(traffic))
    }

    /// Strikes the datagram QP that carries a side's notices and heartbeats.
    pub fn fail_control_qp(&mut self, side: usize, fault: QpFault) {
        let qp = self.connections[0].ends[side].qp;
        let control = self.host(side).poller.endpoint(qp).unwrap().control.unwrap();
        assert!(self.faults[side].fail_qp(control.qp_number, fault));
    }

    /// Runs until some end has begun to recover.
    pub fn until_broken(&mut self) {
        let is_broken = |world: &mut Self| {
            world.ends().any(|(index, side)| world.state(index, side) != QpState::Ready)
        };
        self.until(is_broken);
    }

    /// Does `case`, expects it to cause a recovery, and settles.
    pub fn recover_from(&mut self, name: String, case: impl FnOnce(&mut Self)) {
        self.case = name;
        let before = self.tally.recoveries;
        case(self);
        self.until(|world| world.tally.recoveries >= before + 2);
        self.settle();
    }

    /// Of the first connection's last `count` requests from side 0.
    pub fn statuses(&self, count: usize) -> Vec<Status> {
        self.connections[0].checkers[0].statuses(count)
    }

    pub fn count(&self, status: Status) -> u64 {
        self.tally.statuses.get(&status).copied().unwrap_or(0)
    }
}
