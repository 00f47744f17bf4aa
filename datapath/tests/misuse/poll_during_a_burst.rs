use spinverbs::{Poller, Qp};

fn polling(poller: &mut Poller, qp: Qp) {
    let burst = poller.burst(qp);
    let _ = poller.poll();
    drop(burst);
}

fn destroying(poller: &mut Poller, qp: Qp) {
    let burst = poller.receive_burst(qp);
    let _ = poller.destroy_qp(qp);
    drop(burst);
}

fn main() {}
