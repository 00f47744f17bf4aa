//! Moving QPs between states.

use mlx5::capability::{atomic_caps, cap_type};
use mlx5::command::{opcode, status};
use mlx5::firmware::{more_ads, more_qpc};
use mlx5::qp::{ads, atomic_mode, optional, qpc, service, state, ts_format};
use softhca::{Model, Options};

use crate::host::{Host, PAGE, keep, on_path, set};

#[test]
fn a_qp_goes_through_every_state_and_its_context_follows() {
    let mut host = Host::ready(Options::default());
    let qp = host.create_qp(keep).unwrap();
    let query = |host: &mut Host| {
        let context = host.query_qp(qp);
        [qpc::STATE, qpc::MTU, qpc::NEXT_RCV_PSN, qpc::NEXT_SEND_PSN]
            .map(|field| field.get(&context))
    };
    assert_eq!(query(&mut host), [state::RST, 0, 0, 0]);
    host.rst2init(qp, keep).unwrap();
    assert_eq!(query(&mut host), [state::INIT, 0, 0, 0]);
    host.init2rtr(qp, qp, 0, set(&[(qpc::NEXT_RCV_PSN, 11)])).unwrap();
    assert_eq!(query(&mut host), [state::RTR, 3, 11, 0]);
    host.rtr2rts(qp, set(&[(qpc::NEXT_SEND_PSN, 22)])).unwrap();
    assert_eq!(query(&mut host), [state::RTS, 3, 11, 22]);
    host.on_qp(opcode::TO_ERR_QP, qp).unwrap();
    assert_eq!(query(&mut host)[0], state::ERR);
    host.on_qp(opcode::TO_RST_QP, qp).unwrap();
    assert_eq!(query(&mut host)[..2], [state::RST, 0]);
    host.assert_clean();
}

#[test]
fn a_transition_from_the_wrong_state_is_refused_and_changes_nothing() {
    let mut host = Host::ready(Options::default());
    let qp = host.fresh_qp();
    let before = host.query_qp(qp);
    let skipped = host.rtr2rts(qp, keep);
    host.assert_refused(skipped, status::BAD_QP_STATE_ERR, "another state");
    let resumed = host.modify_qp(opcode::SQERR2RTS_QP, qp, 0, keep);
    host.assert_refused(resumed, status::BAD_QP_STATE_ERR, "another state");
    assert_eq!(host.query_qp(qp), before);
    host.on_qp(opcode::TO_ERR_QP, qp).unwrap();
    let revived = host.rst2init(qp, keep);
    host.assert_refused(revived, status::BAD_QP_STATE_ERR, "another state");
}

#[test]
fn what_linux_repeats_and_adds_in_each_transition_is_accepted() {
    let mut host = Host::ready(Options::default());
    let extras = [
        (more_qpc::RLKY, 1),
        (more_qpc::FRE, 1),
        (more_qpc::XRCD, 3),
        (more_qpc::SRQN_RMPN_XRQN, 4),
    ];
    let qp = host.create_qp(set(&extras)).unwrap();
    let repeated = [
        (qpc::PM_STATE, 3),
        (qpc::PD, host.domain),
        (qpc::CQN_SND, qp.cq),
        (qpc::CQN_RCV, qp.cq),
        (qpc::LOG_ACK_REQ_FREQ, 8),
    ];
    host.rst2init(qp, set(&repeated)).unwrap();
    host.init2rtr(qp, qp, optional::RRE | optional::RWE | optional::RAE, |context| {
        set(&repeated)(context);
        on_path(&[
            (ads::TCLASS, 96),
            (ads::DSCP, 24),
            (ads::FLOW_LABEL, 5),
            (more_ads::STAT_RATE, 1),
        ])(context);
    })
    .unwrap();
    host.rtr2rts(qp, set(&repeated)).unwrap();
    host.assert_clean();
}

#[test]
fn a_ud_qp_needs_no_path_and_has_the_largest_mtu_whatever_the_port() {
    let mut host = Host::ready(Options::default());
    let qp = host.create_qp(set(&[(qpc::ST, service::UD)])).unwrap();
    host.rst2init(qp, set(&[(qpc::Q_KEY, 0x1111)])).unwrap();
    let sizes = [(qpc::MTU, 5), (qpc::LOG_MSG_MAX, 12)];
    let masked = host.modify_qp(opcode::INIT2RTR_QP, qp, optional::RWE, set(&sizes));
    host.assert_refused(masked, status::BAD_PARAM_ERR, "not optional here");
    host.modify_qp(opcode::INIT2RTR_QP, qp, 0, set(&sizes)).unwrap();
    host.modify_qp(opcode::RTR2RTS_QP, qp, optional::Q_KEY, set(&[(qpc::Q_KEY, 0x1111)])).unwrap();
    assert_eq!(qpc::STATE.get(&host.query_qp(qp)), state::RTS);
    host.assert_clean();
}

#[test]
fn leaving_pm_state_at_zero_is_refused() {
    let mut host = Host::ready(Options::default());
    let result = host.create_qp(set(&[(qpc::PM_STATE, 0)]));
    host.assert_refused(result, status::BAD_PARAM_ERR, "pm_state");
}

#[test]
fn leaving_the_port_at_zero_is_refused() {
    let mut host = Host::ready(Options::default());
    let qp = host.create_qp(keep).unwrap();
    let init = host.rst2init(qp, on_path(&[(ads::VHCA_PORT_NUM, 0)]));
    host.assert_refused(init, status::BAD_PARAM_ERR, "port is not 1");
    host.rst2init(qp, keep).unwrap();
    let ready = host.init2rtr(qp, qp, 0, on_path(&[(ads::VHCA_PORT_NUM, 0)]));
    host.assert_refused(ready, status::BAD_PARAM_ERR, "port is not 1");
}

#[test]
fn omitting_a_mask_bit_leaves_the_right_off() {
    let mut host = Host::ready(Options::default());
    let mut path = host.connect(optional::RWE, set(&[(qpc::RWE, 1)]));
    assert_eq!(host.write_remote(&mut path), 0);
    host.assert_clean();

    let mut path = host.connect(0, set(&[(qpc::RWE, 1)]));
    assert_eq!(host.violations(), ["a QP field was set without its bit in the optional mask"; 2]);
    assert_ne!(host.write_remote(&mut path), 0);
    assert_eq!(host.memory.read(path.target, 8), [0; 8]);
}

#[test]
fn exceeding_the_read_depth_capabilities_is_refused() {
    let mut host = Host::ready(Options::default());
    let qp = host.fresh_qp();
    let responder = host.init2rtr(qp, qp, 0, set(&[(qpc::LOG_RRA_MAX, 5)]));
    host.assert_refused(responder, status::BAD_PARAM_ERR, "log_rra_max");
    host.init2rtr(qp, qp, 0, set(&[(qpc::LOG_RRA_MAX, 4)])).unwrap();
    let initiator = host.rtr2rts(qp, set(&[(qpc::LOG_SRA_MAX, 5)]));
    host.assert_refused(initiator, status::BAD_PARAM_ERR, "log_sra_max");
    host.rtr2rts(qp, set(&[(qpc::LOG_SRA_MAX, 4)])).unwrap();
}

#[test]
fn passing_counts_where_logarithms_are_due_is_refused() {
    let mut host = Host::ready(Options::default());
    host.create_qp(set(&[(qpc::LOG_SQ_SIZE, 3)])).unwrap();
    let blocks = host.create_qp(set(&[(qpc::LOG_SQ_SIZE, 8)]));
    host.assert_refused(blocks, status::BAD_INP_LEN_ERR, "page list is too short");
    let entries = host.create_cq(set(&[(mlx5::object::cqc::LOG_CQ_SIZE, 31)]));
    host.assert_refused(entries, status::BAD_PARAM_ERR, "CQ is too large");
}

#[test]
fn setting_infiniband_fields_on_an_ethernet_path_is_refused() {
    let mut host = Host::ready(Options::default());
    let qp = host.fresh_qp();
    for field in [ads::GRH, ads::RLID, ads::SL, ads::FL] {
        let result = host.init2rtr(qp, qp, 0, on_path(&[(field, 1)]));
        host.assert_refused(
            result,
            status::BAD_PARAM_ERR,
            "of the path are reserved or not offered",
        );
    }
}

#[test]
fn sizes_that_have_no_meaning_are_refused() {
    let mut host = Host::ready(Options::default());
    let qp = host.fresh_qp();
    for (field, value, words) in [
        (qpc::MTU, 0, "path MTU"),
        (qpc::MTU, 6, "path MTU"),
        (qpc::LOG_MSG_MAX, 31, "log_msg_max"),
    ] {
        let result = host.init2rtr(qp, qp, 0, set(&[(field, value)]));
        host.assert_refused(result, status::BAD_PARAM_ERR, words);
    }
    let mut path = host.connect(0, set(&[(qpc::LOG_MSG_MAX, 6)]));
    assert_eq!(host.send(&mut path, 64), 0);
    assert_eq!(host.send(&mut path, 65), mlx5::cqe::syndrome::LOCAL_LENGTH_ERR);
}

#[test]
fn atomics_need_a_mode_and_the_hosts_byte_order() {
    for (native, caught) in [(true, 0), (false, 1)] {
        let mut host = Host::booted(Options::default());
        let mut caps = host.caps(cap_type::ATOMIC);
        atomic_caps::REQ_8B_ENDIANNESS_MODE.set(&mut caps, native);
        host.set_caps(cap_type::ATOMIC * 2, &caps).unwrap();
        host.init();
        host.open(PAGE);
        let qp = host.create_qp(keep).unwrap();
        let modeless = host.rst2init(qp, set(&[(qpc::RAE, 1)]));
        host.assert_refused(modeless, status::BAD_PARAM_ERR, "without a mode");
        host.rst2init(qp, set(&[(qpc::RAE, 1), (qpc::ATOMIC_MODE, atomic_mode::IB_SPEC)])).unwrap();
        assert_eq!(host.violations().len(), caught);
    }
}

#[test]
fn a_free_running_timestamp_is_refused_where_the_card_has_none() {
    let free_running = [(qpc::TS_FORMAT, ts_format::FREE_RUNNING)];
    Host::ready(Options::default()).create_qp(set(&free_running)).unwrap();
    let mut host = Host::ready(Options { model: Model::ConnectX7, ..Options::default() });
    let result = host.create_qp(set(&free_running));
    host.assert_refused(result, status::BAD_PARAM_ERR, "timestamp");
}
