//! An echo server and its client, each on a poller of its own: `echo [DEVICE]`.

use spinverbs::{Device, Error, QpConfig, Queue, Request};

fn main() -> Result<(), Error> {
    let device = Device::open(&std::env::args().nth(1).unwrap_or("soft".into()))?;
    let (mut client, mut server) = (device.poller()?, device.poller()?);
    let client_qp = client.create_qp(&QpConfig::default())?;
    let server_qp = server.create_qp(&QpConfig::default())?;
    client.connect(client_qp, &server.endpoint(server_qp)?)?;
    server.connect(server_qp, &client.endpoint(client_qp)?)?;

    client.post(client_qp, Request::send(b"hello"))?;
    loop {
        if let Some(completion) = server.poll() {
            completion.check()?;
            let queue = completion.queue();
            if let (Queue::Receive, Some(message)) = (queue, completion.into_buffer()) {
                server.post(server_qp, Request::send(message))?;
            }
        }
        if let Some(completion) = client.poll() {
            completion.check()?;
            if completion.queue() == Queue::Receive {
                println!("echoed: {}", completion.bytes().escape_ascii());
                return Ok(());
            }
        }
    }
}
