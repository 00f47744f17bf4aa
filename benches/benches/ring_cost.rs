//! The driver's CPU cost per request, through the safe API: the work of `peers/libmlx5_cost.c`.
//!
//! Each round posts 256 requests, lets the software HCA execute them and write a CQE for each, and
//! polls them. The posting and the polling are timed; the device's work is not. Prints CSV: case,
//! API, then nanoseconds per request (the median of the rounds).

use std::hint::black_box;
use std::time::{Duration, Instant};

use spinverbs::{
    Buffer, Completion, DoorbellMode, Error, PollerConfig, QpConfig, Receives, RemoteWindow,
    Request, Signalling, Status,
};
use spinverbs_benches::{End, Pair};

const DEPTH: usize = 256;
const ROUNDS: usize = 4001;
const SLOT: usize = 64;

const SEND_INLINE: u8 = 0;
const WRITE: u8 = 1;
const RECEIVE: u8 = 2;

/// The application's side: the bytes that it sends inline, and the buffers that it is not using.
struct Memory {
    bytes: Box<[[u8; SLOT]; DEPTH]>,
    buffers: [Option<Buffer>; DEPTH],
    window: RemoteWindow,
}

#[inline(never)]
fn post<const OP: u8, const BATCH: usize>(end: &mut End, memory: &mut Memory) -> Result<(), Error> {
    let (poller, qp, window) = (&mut end.poller, end.qp, memory.window);
    let mut buffer =
        |id: usize| memory.buffers[id % DEPTH].take().expect("the buffer has come back");
    let request = |id: usize, buffer: &mut dyn FnMut(usize) -> Buffer| match OP {
        WRITE => Request::write(window.at((id * SLOT) as u64), buffer(id)).tag(id as u64),
        _ => Request::send(&memory.bytes[id][..8]).tag(id as u64),
    };
    for first in (0..DEPTH).step_by(BATCH) {
        match (OP, BATCH) {
            (RECEIVE, 1) => poller.post_receive(qp, buffer(first), first as u64)?,
            (_, 1) => poller.post(qp, request(first, &mut buffer))?,
            (RECEIVE, _) => {
                let mut burst = poller.receive_burst(qp)?;
                for id in first..first + BATCH {
                    burst.post(buffer(id), id as u64)?;
                }
            }
            _ => {
                let mut burst = poller.burst(qp)?;
                for id in first..first + BATCH {
                    burst.post(request(id, &mut buffer))?;
                }
            }
        }
    }
    Ok(())
}

/// Reads each completion's tag and status, and a receive's length, and takes its buffer back.
/// Returns their sum as a check. Each batch publishes the consumer index.
#[inline(never)]
fn poll<const OP: u8, const BATCH: usize>(end: &mut End, memory: &mut Memory) -> usize {
    let (mut sum, buffers) = (0, &mut memory.buffers);
    let mut take = |completion: Completion| {
        let id = completion.tag() as usize;
        sum += id + usize::from(completion.status() != Status::Success);
        if OP == RECEIVE {
            sum += completion.byte_len();
        }
        if let Some(buffer) = completion.into_buffer() {
            assert!(buffers[id % DEPTH].replace(buffer).is_none(), "a tag has come back twice");
        }
    };
    for _ in 0..DEPTH / BATCH {
        match BATCH {
            1 => take(end.poller.poll().expect("the device has completed the whole round")),
            _ => assert_eq!(end.poller.poll_batch(BATCH, &mut take), BATCH),
        }
    }
    sum
}

/// Has the software HCA execute a round, and leaves the near end's CQEs unpolled.
fn complete<const OP: u8>(Pair { near, far, .. }: &mut Pair) -> Result<(), Error> {
    let (mut sent, mut completed) = (0, 0);
    // A WRITE shows nothing at the far end. Each step moves 64 packets, so these turns are plenty.
    let expected = if OP == WRITE { 0 } else { DEPTH };
    let mut quiet_turns = 0;
    while completed < expected || quiet_turns < DEPTH / 16 {
        while OP == RECEIVE && sent < DEPTH {
            far.poller.post(far.qp, Request::send(&[0; SLOT]))?;
            sent += 1;
        }
        near.poller.advance();
        completed += far.drain();
        quiet_turns += usize::from(completed == expected);
    }
    Ok(())
}

fn measure<const OP: u8, const BATCH: usize>(name: &str, mode: DoorbellMode) -> Result<(), Error> {
    let depth = DEPTH as u32;
    let poller = PollerConfig {
        completion_capacity: 2 * depth,
        buffers: depth,
        buffer_len: SLOT as u32,
        ..PollerConfig::default()
    };
    let qp = QpConfig {
        send_depth: depth,
        receive_depth: depth,
        receives: Receives::Manual,
        max_inline: 8,
        max_gather: 1,
        signalling: Signalling::Every(1),
        ..QpConfig::default()
    };
    let mut pair = Pair::new(mode, &poller, &qp, DEPTH * SLOT)?;
    pair.far.poller.post(pair.far.qp, Request::send(&[]))?;
    let first = pair.near.poller.buffer()?;
    pair.near.poller.post_receive(pair.near.qp, first, 0)?;
    // Until a message has gone each way, the ends may not have found each other.
    while pair.far.drain() == 0 {
        pair.near.drain();
    }
    pair.near.drain();

    let mut full_buffer =
        || pair.near.poller.buffer().and_then(|mut b| b.append(&[0; SLOT]).map(|()| b));
    let buffers = std::array::from_fn(|_| full_buffer().ok());
    let memory =
        &mut Memory { bytes: Box::new([[0; SLOT]; DEPTH]), buffers, window: pair.window.remote() };
    let (mut posting, mut polling) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        let start = Instant::now();
        post::<OP, BATCH>(&mut pair.near, black_box(memory))?;
        posting.push(start.elapsed());
        complete::<OP>(&mut pair)?;
        let start = Instant::now();
        let sum = poll::<OP, BATCH>(&mut pair.near, memory);
        polling.push(start.elapsed());
        assert_eq!(sum, DEPTH * (DEPTH - 1) / 2 + if OP == RECEIVE { DEPTH * SLOT } else { 0 });
    }
    let (post_ns, poll_ns) = (median_ns(posting), median_ns(polling));
    let suffix = if mode == DoorbellMode::Uncached { "_uncached" } else { "" };
    println!(
        "{name}_x{BATCH}{suffix},spinverbs,{post_ns:.2},{poll_ns:.2},{:.2}",
        post_ns + poll_ns
    );
    Ok(())
}

fn median_ns(mut rounds: Vec<Duration>) -> f64 {
    rounds.sort_unstable();
    rounds[ROUNDS / 2].as_nanos() as f64 / DEPTH as f64
}

fn main() -> Result<(), Error> {
    println!("case,api,post_ns,poll_ns,total_ns");
    for mode in [DoorbellMode::BlueFlame, DoorbellMode::Uncached] {
        measure::<SEND_INLINE, 1>("send_inline8", mode)?;
        measure::<SEND_INLINE, 32>("send_inline8", mode)?;
        measure::<WRITE, 1>("write64", mode)?;
        measure::<WRITE, 32>("write64", mode)?;
        // Receives have no doorbell.
        if mode == DoorbellMode::BlueFlame {
            measure::<RECEIVE, 1>("recv64", mode)?;
            measure::<RECEIVE, 32>("recv64", mode)?;
        }
    }
    Ok(())
}
