use spinverbs::{Buffer, Poller, Qp, Request};

fn after_a_send(poller: &mut Poller, qp: Qp, mut buffer: Buffer) {
    let _ = poller.post(qp, Request::send(buffer));
    buffer[0] = 1;
}

fn after_a_receive(poller: &mut Poller, qp: Qp, buffer: Buffer) -> u8 {
    let _ = poller.post_receive(qp, buffer, 0);
    buffer[0]
}

fn through_an_earlier_borrow(poller: &mut Poller, qp: Qp, buffer: Buffer) -> u8 {
    let bytes = &buffer[..];
    let _ = poller.post_receive(qp, buffer, 0);
    bytes[0]
}

fn main() {}
