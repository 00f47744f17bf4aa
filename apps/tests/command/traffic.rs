//! Every operation, in one process and between two.

use serde_json::{Value, json};

use crate::harness::{cores, run, run_both_ends, server};

/// Empty, inline, the last inline and the first that is not, and several packets with a ragged end.
const SIZES: [u64; 6] = [0, 1, 8, 92, 93, 10_001];

fn cases(sizes: &[u64]) -> impl Iterator<Item = (&'static str, u64)> {
    let sized = |op| sizes.iter().map(move |&size| (op, size));
    ["send", "write", "read"].into_iter().flat_map(sized).chain([("atomic", 8)])
}

#[track_caller]
fn assert_measured(result: &Value, op: &str, size: u64, count: u64) {
    assert_eq!((&result["op"], &result["size"]), (&json!(op), &json!(size)), "{result}");
    let number = |key| result[key].as_f64().unwrap_or_else(|| panic!("no {key} in {result}"));
    if result["command"] == "lat" {
        assert_eq!(result["samples"], count, "{result}");
        assert_eq!(result["halved"], op == "send" || op == "write", "{result}");
        let times = ["min_ns", "p50_ns", "p99_ns", "p999_ns", "p99999_ns", "max_ns"].map(number);
        assert!(times[0] > 0.0 && times.is_sorted(), "{result}");
        // The samples tile the measured time, to within the rounding of their mean.
        let parts = if result["halved"] == true { 2.0 } else { 1.0 };
        let mean_ns = number("elapsed_s") * 1e9 / count as f64 / parts;
        assert!((number("mean_ns") - mean_ns).abs() <= 1.0, "{result}");
    } else {
        assert_eq!(result["messages"], count, "{result}");
        let rate = count as f64 / number("elapsed_s");
        assert!((number("messages_per_s") - rate).abs() <= rate * 1e-9, "{result}");
        let throughput = rate * size as f64;
        assert!((number("bytes_per_s") - throughput).abs() <= throughput * 1e-9, "{result}");
    }
}

fn in_one_process(command: &str, op: &str, size: u64, count: u64, options: &str) {
    let arguments = format!("{command} --op {op} -s {size} -n {count} --json {options}");
    if let Some(ended) = run_both_ends(&arguments) {
        let result = ended.json();
        assert_measured(&result, op, size, count);
        assert_eq!(result["verified"], options.contains("--verify"));
    }
}

#[test]
fn lat_runs_every_operation_at_every_size() {
    let _cores = cores();
    for (op, size) in cases(&SIZES) {
        in_one_process("lat", op, size, 20, "--verify");
    }
    // More than a send queue of inline messages, and than there are markers for a watched WRITE.
    for (op, size) in cases(&[0, 8, 10_001]) {
        in_one_process("lat", op, size, 150, "");
    }
}

#[test]
fn bw_runs_every_operation_at_every_size() {
    let _cores = cores();
    for (op, size) in cases(&SIZES) {
        in_one_process("bw", op, size, if size < 4096 { 1501 } else { 101 }, "--verify");
    }
    for (op, size) in cases(&[0, 8, 10_001]) {
        in_one_process("bw", op, size, 101, "");
    }
}

#[test]
fn messages_longer_than_the_links_ring_arrive_whole() {
    let _cores = cores();
    for command in ["lat", "bw"] {
        for op in ["send", "write", "read"] {
            in_one_process(command, op, (1 << 20) + 3, 4, "--verify");
        }
    }
}

#[test]
fn any_depth_keeps_verified_messages_apart() {
    let _cores = cores();
    for (op, size) in cases(&[5000]) {
        for depth in [1, 3, 4096] {
            in_one_process("bw", op, size, 30, &format!("--verify --depth {depth}"));
        }
    }
}

#[test]
fn two_processes_run_every_operation_and_agree_on_the_count() {
    let _cores = cores();
    for command in ["lat", "bw"] {
        for (op, size) in cases(&[8, 10_001]) {
            let (server, address) = server(command);
            let traffic = format!("--op {op} -s {size} -n 20 --verify");
            let result = run(&format!("{command} {address} {traffic} --json")).json();
            assert_measured(&result, op, size, 20);
            assert_eq!(result["peer"], address.to_string());
            assert_eq!(result["peer_setup"]["device"], "soft");

            let served = server.wait().json();
            // The last ping only ends the sample before it.
            let unmeasured = result["warm_up"].as_u64().unwrap() + u64::from(command == "lat");
            assert_eq!(served["messages"], 20 + unmeasured, "{served}");
            assert_eq!((&served["op"], &served["verified"]), (&json!(op), &json!(true)));
            let share_a_core = served["cores"] == result["cores"];
            assert_eq!(share_a_core, spinverbs::available_cores().len() == 1);
        }
    }
}

#[test]
fn a_timed_run_lasts_its_time() {
    let _cores = cores();
    for command in ["lat", "bw"] {
        if let Some(ended) = run_both_ends(&format!("{command} -D 0.2 --json")) {
            let result = ended.json();
            assert!(result["elapsed_s"].as_f64().unwrap() >= 0.2, "{result}");
            let (count, size) = if command == "lat" { ("samples", 8) } else { ("messages", 65536) };
            assert_measured(&result, "send", size, result[count].as_u64().unwrap());
        }
    }
}
