//! Breaks a connection, shows what its completions say, and goes on with the same handles:
//! `resume [DEVICE]`. The exit status tells whether all went as it should.

use std::collections::HashMap;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use spinverbs::{
    Buffer, Completion, Device, Opcode, Poller, Qp, QpConfig, Receives, Remote, Request, Status,
};

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

const PATIENCE: Duration = Duration::from_secs(30);

/// Both ends of a connection, and every buffer that the device has of theirs.
struct Pair {
    poller: Poller,
    client: Qp,
    server: Qp,
    /// The address of the buffer that was posted with each tag.
    lent: HashMap<u64, *const u8>,
    last_tag: u64,
}

fn main() -> ExitCode {
    let name = std::env::args().nth(1).unwrap_or("soft".into());
    match run(&name) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(device: &str) -> Outcome {
    let mut poller = Device::open(device)?.poller()?;
    let config = QpConfig { receives: Receives::Manual, ..QpConfig::default() };
    let (client, server) = (poller.create_qp(&config)?, poller.create_qp(&config)?);
    let mut pair = Pair { poller, client, server, lent: HashMap::new(), last_tag: 0 };
    pair.connect()?;
    pair.deliver("before the error")?;

    pair.provoke_error()?;
    // A reset gives back whatever is still posted, and leaves the handle as good as new.
    pair.poller.reset(client)?;
    pair.poller.reset(server)?;
    while !pair.lent.is_empty() {
        let completion = pair.next()?;
        show(&completion);
        require(completion.status() == Status::Flushed, "only flushes follow the first error")?;
    }

    pair.connect()?;
    pair.deliver("after the reset")?;
    require(pair.poller.poll().is_none(), "nothing completes twice")?;
    require(pair.poller.statistics().buffers_in_use == 0, "every buffer is back in its pool")?;
    println!("each of {} buffers came back once", pair.last_tag);
    Ok(())
}

impl Pair {
    fn connect(&mut self) -> Outcome {
        self.poller.connect(self.client, &self.poller.endpoint(self.server)?)?;
        Ok(self.poller.connect(self.server, &self.poller.endpoint(self.client)?)?)
    }

    fn deliver(&mut self, text: &str) -> Outcome {
        let (empty, receive_tag) = self.lend("")?;
        self.poller.post_receive(self.server, empty, receive_tag)?;
        let (message, send_tag) = self.lend(text)?;
        self.poller.post(self.client, Request::send(message).tag(send_tag))?;
        while !self.lent.is_empty() {
            let completion = self.next()?;
            completion.check()?;
            require(completion.bytes() == text.as_bytes(), "the message arrives unchanged")?;
        }
        println!("delivered {text:?}");
        Ok(())
    }

    /// Posts a WRITE to a window that does not exist, with innocent work around it.
    fn provoke_error(&mut self) -> Outcome {
        for qp in [self.client, self.server] {
            let (empty, tag) = self.lend("")?;
            self.poller.post_receive(qp, empty, tag)?;
        }
        let ((stray, stray_tag), (next, next_tag)) = (self.lend("stray")?, self.lend("next")?);
        let mut burst = self.poller.burst(self.client)?;
        burst.post(Request::write(Remote { address: 0x1000, key: 0xbad }, stray).tag(stray_tag))?;
        burst.post(Request::send(next).tag(next_tag))?;
        drop(burst);

        loop {
            let completion = self.next()?;
            show(&completion);
            if completion.status().is_cause() {
                let told = (completion.qp(), completion.opcode(), completion.tag());
                require(told == (self.client, Opcode::Write, stray_tag), "the WRITE is blamed")?;
                return require(completion.status() == Status::RemoteAccess, "the peer refuses it");
            }
        }
    }

    /// A buffer that holds `text`, and the tag to post it with.
    fn lend(&mut self, text: &str) -> Outcome<(Buffer, u64)> {
        let mut buffer = self.poller.buffer()?;
        buffer.append(text.as_bytes())?;
        self.last_tag += 1;
        self.lent.insert(self.last_tag, buffer.as_ptr());
        Ok((buffer, self.last_tag))
    }

    /// The next completion, which must bring back the buffer that was posted with its tag.
    fn next(&mut self) -> Outcome<Completion> {
        let start = Instant::now();
        while start.elapsed() < PATIENCE {
            if let Some(completion) = self.poller.poll() {
                let posted = self.lent.remove(&completion.tag());
                require(posted == Some(completion.bytes().as_ptr()), "a buffer comes back once")?;
                return Ok(completion);
            }
        }
        Err(format!("no completion came for the tags {:?}", self.lent.keys()).into())
    }
}

fn show(completion: &Completion) {
    let (number, queue) = (completion.qp_number(), completion.queue());
    let (opcode, tag, status) = (completion.opcode(), completion.tag(), completion.status());
    println!("QP {number:#x}, {queue:?} queue, {opcode:?}, tag {tag}: {status}");
}

fn require(holds: bool, claim: &str) -> Outcome {
    if holds { Ok(()) } else { Err(format!("expected that {claim}").into()) }
}

#[test]
fn traffic_resumes_after_an_error() {
    run("soft").unwrap();
}
