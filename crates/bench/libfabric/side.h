/* What both libfabric columns do to open an endpoint. They are C because libfabric's calls are inline
 * functions of its headers. A failed call ends the process. */

#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct side {
    struct fi_info *info;
    struct fid_domain *domain;
    struct fid_av *av;
    struct fid_cq *cq;
    struct fid_ep *ep;
    /* What libfabric chose. */
    char identity[128];
};

__attribute__((cold, noreturn)) static void fail(const char *call, long error)
{
    fprintf(stderr, "%s: %s\n", call, fi_strerror(-error));
    exit(1);
}

#define CHECK(call) \
    do { \
        long error = (call); \
        if (error != 0) \
            fail(#call, error); \
    } while (0)

/* Opens a NIC with the hints, and with the provider's fastest setting: no locks. */
static void open_side(struct side *side, struct fi_info *hints, unsigned nic, struct fi_cq_attr *cq)
{
    struct fid_fabric *fabric;
    struct fi_av_attr av = {.type = FI_AV_TABLE};
    char domain[32];

    snprintf(domain, sizeof(domain), "efa_%u-rdm", nic);
    hints->ep_attr->type = FI_EP_RDM;
    hints->domain_attr->name = strdup(domain);
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->control_progress = FI_PROGRESS_AUTO + 2; /* 2.0's FI_PROGRESS_CONTROL_UNIFIED */
    hints->domain_attr->mr_mode |= FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    CHECK(fi_getinfo(FI_VERSION(2, 0), NULL, NULL, 0, hints, &side->info));
    CHECK(fi_fabric(side->info->fabric_attr, &fabric, NULL));
    CHECK(fi_domain(fabric, side->info, &side->domain, NULL));
    CHECK(fi_av_open(side->domain, &av, &side->av, NULL));
    CHECK(fi_cq_open(side->domain, cq, &side->cq, NULL));
    CHECK(fi_endpoint(side->domain, side->info, &side->ep, NULL));
    CHECK(fi_ep_bind(side->ep, &side->av->fid, 0));
    CHECK(fi_ep_bind(side->ep, &side->cq->fid, FI_TRANSMIT | FI_RECV));
    CHECK(fi_enable(side->ep));
    snprintf(side->identity, sizeof(side->identity), "libfabric %u.%u, provider %s, fabric %s",
             FI_MAJOR(fi_version()), FI_MINOR(fi_version()), side->info->fabric_attr->prov_name,
             side->info->fabric_attr->name);
}

/* Returns the address by which `side` knows `peer`. */
static fi_addr_t introduce(struct side *side, const struct side *peer)
{
    char name[64];
    size_t len = sizeof(name);
    fi_addr_t address;

    CHECK(fi_getname(&peer->ep->fid, name, &len));
    CHECK(fi_av_insert(side->av, name, 1, &address, 0, NULL) - 1);
    return address;
}

static struct fid_mr *register_memory(const struct side *side, const struct iovec *memory)
{
    uint64_t access = FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
    struct fid_mr *mr;

    CHECK(fi_mr_reg(side->domain, memory->iov_base, memory->iov_len, access, 0, 0, 0, &mr, NULL));
    return mr;
}

static inline size_t read_completions(const struct side *side, struct fi_cq_msg_entry *entries, size_t most)
{
    ssize_t count = fi_cq_read(side->cq, entries, most);

    if (count < 0 && count != -FI_EAGAIN)
        fail("fi_cq_read", count);
    return count < 0 ? 0 : count;
}
