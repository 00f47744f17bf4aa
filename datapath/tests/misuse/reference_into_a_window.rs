use spinverbs::{Access, Buffer, Domain, Poller, Window};

fn through_the_buffer(poller: &mut Poller, domain: Domain, buffer: Buffer) -> u8 {
    let bytes = &buffer[..];
    let _ = poller.expose(domain, buffer, Access::ALL);
    bytes[0]
}

fn after_revoking(poller: &mut Poller, window: Window) {
    let _ = poller.revoke(window);
    let _ = window.load(0);
}

fn main() {}
