/* Sets up one queue pair through stock rdma-core, and hands its rings to the tests. */
#include <errno.h>
#include <infiniband/efadv.h>
#include <string.h>

struct options {
    uint32_t nic, inline_size, sq_depth, rq_depth, cq_depth, rnr_retry, qkey, channel;
};

struct port {
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_comp_channel *channel;
    struct ibv_cq *cq;
    struct ibv_qp *qp;
    uint32_t number;
    int channel_fd;
    struct efadv_wq_attr sq, rq;
    struct efadv_cq_attr cq_ring;
};

static struct ibv_context *open_nic(uint32_t nic)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    struct ibv_context *context = NULL;
    char name[16] = "efa_0";

    name[4] += nic;
    for (struct ibv_device **device = devices; device && *device; device++)
        if (!strcmp(ibv_get_device_name(*device), name))
            context = ibv_open_device(*device);
    if (devices)
        ibv_free_device_list(devices);
    return context;
}

static int start(struct ibv_qp *qp, const struct options *options)
{
    struct ibv_qp_attr init = {.qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = options->qkey};
    struct ibv_qp_attr rtr = {.qp_state = IBV_QPS_RTR};
    struct ibv_qp_attr rts = {.qp_state = IBV_QPS_RTS, .rnr_retry = options->rnr_retry};
    int retry = options->rnr_retry < 7 ? IBV_QP_RNR_RETRY : 0;

    return ibv_modify_qp(qp, &init, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY)
               ?: ibv_modify_qp(qp, &rtr, IBV_QP_STATE)
               ?: ibv_modify_qp(qp, &rts, IBV_QP_STATE | IBV_QP_SQ_PSN | retry);
}

int port_open(struct port *port, const struct options *options)
{
    struct ibv_cq_init_attr_ex cq = {.cqe = options->cq_depth};
    struct efadv_cq_init_attr efa_cq = {.wc_flags = EFADV_WC_EX_WITH_SGID};
    struct efadv_qp_init_attr efa_qp = {.driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD};

    if (!(port->context = open_nic(options->nic)) || !(port->pd = ibv_alloc_pd(port->context)))
        return errno ?: ENODEV;
    if (options->channel) {
        if (!(cq.channel = port->channel = ibv_create_comp_channel(port->context)))
            return errno;
        port->channel_fd = port->channel->fd;
    }
    if (!(port->cq = ibv_cq_ex_to_cq(efadv_create_cq(port->context, &cq, &efa_cq, sizeof(efa_cq)))))
        return errno;

    struct ibv_qp_init_attr_ex qp = {
        .send_cq = port->cq,
        .recv_cq = port->cq,
        .cap = {options->sq_depth, options->rq_depth, 2, 1, options->inline_size},
        .qp_type = IBV_QPT_DRIVER,
        .comp_mask = IBV_QP_INIT_ATTR_PD,
        .pd = port->pd,
    };
    if (!(port->qp = efadv_create_qp_ex(port->context, &qp, &efa_qp, sizeof(efa_qp))))
        return errno;
    port->number = port->qp->qp_num;
    return start(port->qp, options)
               ?: efadv_query_qp_wqs(port->qp, &port->sq, &port->rq, sizeof(port->sq))
               ?: efadv_query_cq(port->cq, &port->cq_ring, sizeof(port->cq_ring));
}

/* Closing the context frees the domain, the regions and the address handles. */
void port_close(struct port *port)
{
    if (port->qp)
        ibv_destroy_qp(port->qp);
    if (port->cq)
        ibv_destroy_cq(port->cq);
    if (port->channel)
        ibv_destroy_comp_channel(port->channel);
    if (port->context)
        ibv_close_device(port->context);
}

int port_take_event(struct port *port)
{
    struct ibv_cq *cq;
    void *context;

    if (ibv_get_cq_event(port->channel, &cq, &context) || cq != port->cq)
        return EIO;
    ibv_ack_cq_events(cq, 1);
    return 0;
}

struct ibv_ah *port_handle(struct port *port, const union ibv_gid *gid, uint16_t *number)
{
    struct ibv_ah_attr attr = {.is_global = 1, .port_num = 1};
    struct efadv_ah_attr efa = {0};
    struct ibv_ah *handle;

    memcpy(&attr.grh.dgid, gid, sizeof(*gid));
    if ((handle = ibv_create_ah(port->pd, &attr)))
        efadv_query_ah(handle, &efa, sizeof(efa));
    *number = efa.ahn;
    return handle;
}

/* With a descriptor, `offset` is the position of `address` in it. */
struct ibv_mr *port_register(struct port *port, void *address, size_t length, int access, int fd,
                             uint64_t offset, uint32_t *keys)
{
    struct ibv_mr *region = fd < 0 ? ibv_reg_mr(port->pd, address, length, access)
                                   : ibv_reg_dmabuf_mr(port->pd, offset, length, (uintptr_t)address, fd, access);

    if (region) {
        keys[0] = region->lkey;
        keys[1] = region->rkey;
    }
    return region;
}
