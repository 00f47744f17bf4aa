//! Peers that come late, vanish, talk nonsense or send the wrong bytes.

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;
use std::{fs, thread};

use rustix::net::{self, AddressFamily, SocketType};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::harness::{Ended, PATIENCE, Running, cores, run, server, spinverbs, wait_until};

const OPS: [&str; 4] = ["send", "write", "read", "atomic"];

fn client(arguments: &str) -> Running {
    Running::start(&mut spinverbs(arguments))
}

/// A port that is this test's, and refuses connections until it is listened on.
fn reserved_port() -> (std::os::fd::OwnedFd, SocketAddr) {
    let flags = net::SocketFlags::CLOEXEC;
    let socket = net::socket_with(AddressFamily::INET, SocketType::STREAM, flags, None).unwrap();
    net::sockopt::set_socket_reuseaddr(&socket, true).unwrap();
    net::bind(&socket, &"127.0.0.1:0".parse::<SocketAddr>().unwrap()).unwrap();
    let address = net::getsockname(&socket).unwrap().try_into().unwrap();
    (socket, address)
}

/// A run that would last an hour, once its traffic has started.
fn long_run(command: &str, options: &str) -> ([Running; 2], SocketAddr) {
    let (server, address) = server(command);
    let ends = [client(&format!("{command} {address} {options}")), server];
    // Setting up takes an end far less than a tenth of a second of its core.
    let user_ticks = |end: &Running| {
        let stat = fs::read_to_string(format!("/proc/{}/stat", end.child.id())).unwrap();
        stat.rsplit_once(") ").unwrap().1.split(' ').nth(11).unwrap().parse::<u64>().unwrap()
    };
    wait_until("both ends spin", || ends.iter().all(|end| user_ticks(end) >= 10));
    (ends, address)
}

/// Runs a pair through a relay that passes each frame to `edit`, with whether the client sent it.
fn relayed(command: &str, options: &str, edit: fn(bool, &mut Value)) -> [Ended; 2] {
    let (server, address) = server(command);
    let relay = TcpListener::bind("127.0.0.1:0").unwrap();
    let client = client(&format!("{command} {} {options}", relay.local_addr().unwrap()));
    thread::spawn(move || {
        let (near, far) = (relay.accept().unwrap().0, TcpStream::connect(address).unwrap());
        let pass = |from: &TcpStream, mut to: &TcpStream, is_clients| {
            for line in BufReader::new(from).lines().map_while(Result::ok) {
                let mut frame = serde_json::from_str(&line).unwrap();
                edit(is_clients, &mut frame);
                let _ = to.write_all(format!("{frame}\n").as_bytes());
            }
            let _ = to.shutdown(std::net::Shutdown::Write);
        };
        thread::scope(|scope| {
            scope.spawn(|| pass(&near, &far, true));
            pass(&far, &near, false);
        });
    });
    [client.wait(), server.wait()]
}

fn replace(frame: &mut Value, pointer: &str, value: impl Into<Value>) {
    if let Some(old) = frame.pointer_mut(pointer) {
        *old = value.into();
    }
}

/// What a server makes of a client that says `words` and then waits. Also gives that client's address.
fn server_told(words: &[u8]) -> (Ended, String) {
    let (server, address) = server("bw");
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_write_timeout(Some(PATIENCE)).unwrap();
    let _ = stream.write_all(words);
    (server.wait(), stream.local_addr().unwrap().to_string())
}

fn opening(version: u32, size: u64, depth: u32) -> Vec<u8> {
    let plan =
        json!({"pace": "stream", "op": "send", "size": size, "depth": depth, "verify": false});
    format!("{}\n", json!({"spinverbs": {"version": version, "command": "bw", "plan": plan}}))
        .into()
}

#[test]
fn a_client_waits_for_a_server_that_is_starting() {
    let _cores = cores();
    let (_reservation, address) = reserved_port();
    let early = client(&format!("lat {} -n 5 --json", address.port()));
    thread::sleep(Duration::from_millis(200));
    let late = run(&format!("lat --listen {address} -s 64"));
    assert_eq!(early.wait().json()["samples"], 5);
    assert!(
        late.text().contains("SEND, 8 B") && late.stderr.contains("client chooses"),
        "{late:?}"
    );
}

#[test]
fn a_client_with_no_server_gives_up_and_names_the_address() {
    let (_reservation, address) = reserved_port();
    run(&format!("bw {address}")).assert_failed(1, &[&address.to_string(), "--listen"]);
}

#[test]
fn a_peer_that_leaves_before_the_run_is_named() {
    let (server, address) = server("lat");
    let name = TcpStream::connect(address).unwrap().local_addr().unwrap().to_string();
    server.wait().assert_failed(1, &[&name, "vanished"]);

    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let name = listener.local_addr().unwrap().to_string();
    thread::spawn(move || drop(listener.accept()));
    run(&format!("lat {name}")).assert_failed(1, &[&name, "vanished"]);
}

#[test]
fn a_peer_that_is_killed_in_any_run_is_named_by_the_other() {
    let _cores = cores();
    let traffic =
        ["lat", "bw"].map(|command| OPS.map(|op| (command, format!("--op {op} -D 3600"))));
    let chaos = ("chaos", "--faults 100000000".into());
    for (command, options) in traffic.into_iter().flatten().chain([chaos]) {
        let ([client, server], address) = long_run(command, &options);
        drop(server);
        client.wait().assert_failed(1, &[&format!("peer {address}")]);

        let ([client, server], _) = long_run(command, &options);
        drop(client);
        server.wait().assert_failed(1, &["peer 127.0.0.1:"]);
    }
}

#[test]
fn chaos_prints_the_damage_that_it_finds_and_fails() {
    let _cores = cores();
    // The server is told of four requests more than each connection has carried.
    let ends = relayed("chaos", "--faults 20 --json", |is_clients, frame| {
        let totals = frame.get_mut("note").and_then(Value::as_array_mut).filter(|_| is_clients);
        for total in totals.into_iter().flatten() {
            *total = (total.as_u64().unwrap() + 4).into();
        }
    });
    for end in ends {
        let result: Value = serde_json::from_str(&end.stdout).unwrap();
        assert!(end.status == Some(1) && end.stderr.contains("verification failed"), "{end:#?}");
        assert!(result["lost"].as_u64() >= Some(2), "{result}");
    }
}

#[test]
fn a_peer_that_freezes_is_noticed_by_its_silence() {
    let _cores = cores();
    let ([client, server], _) = long_run("bw", "--op read -D 3600");
    kill_process(Pid::from_child(&client.child), Signal::STOP).unwrap();
    server.wait().assert_failed(1, &["peer 127.0.0.1:", "said nothing for"]);
}

#[test]
fn a_server_refuses_words_that_it_cannot_trust() {
    for (words, fault) in [
        (b"GET / HTTP/1.1\r\n\r\n".to_vec(), "does not speak"),
        (b"\xff\xfe\0\n".to_vec(), "does not speak"),
        (vec![b'['; 1 << 16], "more than 4096 bytes"),
        (b"\"alive\"\n".to_vec(), "out of turn"),
        (opening(2, 8, 1), "version 2"),
        (opening(1, u64::MAX, 1), "longest message"),
        (opening(1, 8, 0), "from 1 to 4096"),
        (opening(1, 1 << 30, 4096), "exceed 1 GiB"),
        (b"{\"failed\":\"\\u001b[2Jgone\"}\n".to_vec(), "failed: ?[2Jgone"),
        (b"{\"spinverbs\":".to_vec(), "said nothing for 5 s"),
    ] {
        let (ended, name) = server_told(&words);
        ended.assert_failed(1, &[&name, fault]);
    }
}

#[test]
fn both_ends_learn_that_they_run_different_commands() {
    let (server, address) = server("lat");
    run(&format!("bw {address}")).assert_failed(1, &["asked for `bw` of a `lat` server"]);
    server.wait().assert_failed(1, &["asked for `bw` of a `lat` server"]);
}

#[test]
fn a_malformed_endpoint_fails_both_ends() {
    let _cores = cores();
    for end in relayed("lat", "-n 5", |_, frame| replace(frame, "/note/endpoint", "qp=1")) {
        end.assert_failed(1, &["peer 127.0.0.1:", "not an endpoint"]);
    }
}

#[test]
fn wrong_bytes_fail_a_verified_run_at_both_ends() {
    let _cores = cores();
    // The client then fills in no pattern, and the server expects one.
    let demand_pattern = |_, frame: &mut Value| replace(frame, "/spinverbs/plan/verify", true);
    // Each WRITE or READ is then a word away from its place.
    let shift_window = |from_client: bool, frame: &mut Value| {
        if let Some(text) = frame.pointer("/note/window").and_then(Value::as_str)
            && !from_client
        {
            let mut window: spinverbs::RemoteWindow = text.parse().unwrap();
            window.address += 8;
            replace(frame, "/note/window", window.to_string());
        }
    };
    let runs = [
        relayed("lat", "-n 5", demand_pattern),
        relayed("bw", "-n 5", demand_pattern),
        relayed("lat", "-n 5 --op read --verify", shift_window),
        relayed("bw", "-n 5 --op read --verify", shift_window),
        relayed("bw", "-n 1 --op write --verify -s 64", shift_window),
    ];
    for end in runs.iter().flatten() {
        end.assert_failed(1, &["verification failed: byte 0 of message 0"]);
    }
}

#[test]
fn a_count_that_the_server_does_not_share_fails_both_ends() {
    let _cores = cores();
    for op in ["send", "atomic"] {
        let overstate = |_, frame: &mut Value| replace(frame, "/note/messages", 3);
        for end in relayed("bw", &format!("-n 1 --op {op}"), overstate) {
            end.assert_failed(1, &["3 messages were sent, and 2 counted"]);
        }
    }
}
