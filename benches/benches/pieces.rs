//! The pieces of the datapath, one at a time: `cargo bench --bench pieces`.
//!
//! Those named `loopback` include the software HCA's work at both ends, on one thread.

use std::hint::black_box;

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use spinverbs::{DoorbellMode, PollerConfig, QpConfig, Request};
use spinverbs_benches::Pair;

const LARGEST: usize = 64 << 10;

fn pair() -> Pair {
    let poller = PollerConfig { buffers: 4, buffer_len: LARGEST as u32, ..PollerConfig::default() };
    Pair::new(DoorbellMode::Uncached, &poller, &QpConfig::default(), LARGEST).unwrap()
}

fn finish(pair: &mut Pair, mut requests: usize) {
    while requests != 0 {
        requests -= pair.near.drain();
        pair.far.drain();
    }
}

fn poller(c: &mut Criterion) {
    let poller = &mut pair().near.poller;
    c.bench_function("poll, idle", |b| b.iter(|| poller.poll()));
    c.bench_function("buffer, taken and dropped", |b| b.iter(|| drop(black_box(poller.buffer()))));
}

fn small_requests(c: &mut Criterion) {
    let pair = &mut pair();
    let (qp, remote) = (pair.near.qp, pair.window.remote().at(0));
    let mut group = c.benchmark_group("loopback");
    for burst_len in [1, 32] {
        group.throughput(Throughput::Elements(burst_len as u64));
        let mut run = |name, request: &dyn Fn() -> Request<'static>| {
            group.bench_function(BenchmarkId::new(name, burst_len), |b| {
                b.iter(|| {
                    let mut burst = pair.near.poller.burst(qp).unwrap();
                    (0..burst_len).for_each(|_| burst.post(request()).unwrap());
                    drop(burst);
                    finish(pair, burst_len);
                });
            });
        };
        run("send 8 B", &|| Request::send(&[0; 8]));
        run("write 8 B", &|| Request::write(remote, &[0; 8]));
        run("fetch-and-add", &|| Request::fetch_add(remote, 1));
    }
}

fn buffers(c: &mut Criterion) {
    let pair = &mut pair();
    let (qp, remote) = (pair.near.qp, pair.window.remote().at(0));
    let mut group = c.benchmark_group("loopback");
    for len in [200, 4096, LARGEST] {
        group.throughput(Throughput::Bytes(len as u64));
        for name in ["send", "write", "read"] {
            group.bench_function(BenchmarkId::new(name, format!("{len} B")), |b| {
                b.iter(|| {
                    let mut buffer = pair.near.poller.buffer().unwrap();
                    buffer.set_len(len).unwrap();
                    let request = match name {
                        "send" => Request::send(buffer),
                        "write" => Request::write(remote, buffer),
                        _ => Request::read(remote, buffer),
                    };
                    pair.near.poller.post(qp, request).unwrap();
                    finish(pair, 1);
                });
            });
        }
    }
}

criterion_group!(pieces, poller, small_requests, buffers);
criterion_main!(pieces);
