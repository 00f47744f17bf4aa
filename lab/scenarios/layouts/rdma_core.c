/* The declarations whose counterparts are rdma-core's. */
#include <infiniband/mlx5dv.h>

#include "probe.h"

#define CONTROL(field, index, opcode, opmod, qpn) \
    WRITTEN_BY("mlx5::wqe::control::" field, struct mlx5_wqe_ctrl_seg, \
               mlx5dv_set_ctrl_seg(&it, index, opcode, opmod, qpn, 0, 0, 0, 0))
#define CQE(field, getter) READ_BY("mlx5::cqe::cqe64::" field, struct mlx5_cqe64, getter)

void check_rdma_core(void) {
#define FOR_RDMA_CORE
#include "catalogue.h"

    CONTROL("INDEX", UINT16_MAX, 0, 0, 0);
    CONTROL("OPCODE", 0, UINT8_MAX, 0, 0);
    CONTROL("OPMOD", 0, 0, UINT8_MAX, 0);
    CONTROL("QPN", 0, 0, 0, UINT32_MAX);
    CQE("OPCODE", mlx5dv_get_cqe_opcode);
    CQE("FORMAT", mlx5dv_get_cqe_format);
    CQE("SOLICITED", mlx5dv_get_cqe_se);
    CQE("OWNER", mlx5dv_get_cqe_owner);
}
