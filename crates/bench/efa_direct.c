/* The efa-direct column. It is C because libfabric's calls are inline functions of its headers.
 * src/column/fabric.rs declares these functions, and payload.rs the piece. */

#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { RECEIVES = 1024, SENDS = 256, POLL_BATCH = 16 };
enum operation { SEND, PUT, GET };

struct piece {
    char *from, *to;
    size_t len;
};

struct receive {
    struct fi_context2 context;
    char *buffer;
};

struct side {
    struct fid_domain *domain;
    struct fid_av *av;
    struct fid_cq *cq;
    struct fid_ep *ep;
    fi_addr_t peer;
};

typedef void deliver_fn(const void *inbox, const char *data, size_t len);

static struct side sender, receiver;
static struct fi_context2 sends[SENDS];
static struct receive receives[RECEIVES];
static size_t inject_size, receive_size;
static void *local_desc, *receive_desc;
static uint64_t remote_key;
static char identity[128];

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

/* The provider's fastest settings: no locks, and the plainest completion that has a length. */
static void open_side(struct side *side, const char *domain)
{
    struct fi_info *hints = fi_allocinfo(), *info;
    struct fid_fabric *fabric;
    struct fi_av_attr av = {.type = FI_AV_TABLE};
    struct fi_cq_attr cq = {.format = FI_CQ_FORMAT_MSG, .size = RECEIVES + SENDS};

    hints->caps = FI_MSG | FI_RMA;
    hints->mode = FI_CONTEXT2 | FI_RX_CQ_DATA;
    hints->ep_attr->type = FI_EP_RDM;
    hints->fabric_attr->name = strdup("efa-direct");
    hints->domain_attr->name = strdup(domain);
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->control_progress = FI_PROGRESS_AUTO + 2; /* 2.0's FI_PROGRESS_CONTROL_UNIFIED */
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    hints->tx_attr->size = SENDS;
    hints->rx_attr->size = RECEIVES;
    CHECK(fi_getinfo(FI_VERSION(2, 0), NULL, NULL, 0, hints, &info));
    CHECK(fi_fabric(info->fabric_attr, &fabric, NULL));
    CHECK(fi_domain(fabric, info, &side->domain, NULL));
    CHECK(fi_av_open(side->domain, &av, &side->av, NULL));
    CHECK(fi_cq_open(side->domain, &cq, &side->cq, NULL));
    CHECK(fi_endpoint(side->domain, info, &side->ep, NULL));
    CHECK(fi_ep_bind(side->ep, &side->av->fid, 0));
    CHECK(fi_ep_bind(side->ep, &side->cq->fid, FI_TRANSMIT | FI_RECV));
    CHECK(fi_enable(side->ep));
    inject_size = info->tx_attr->inject_size;
    snprintf(identity, sizeof(identity), "libfabric %u.%u, provider %s, fabric %s", FI_MAJOR(fi_version()),
             FI_MINOR(fi_version()), info->fabric_attr->prov_name, info->fabric_attr->name);
}

static void introduce(struct side *side, const struct side *peer)
{
    char address[64];
    size_t len = sizeof(address);

    CHECK(fi_getname(&peer->ep->fid, address, &len));
    CHECK(fi_av_insert(side->av, address, 1, &side->peer, 0, NULL) - 1);
}

static struct fid_mr *register_memory(const struct side *side, const struct iovec *memory)
{
    uint64_t access = FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
    struct fid_mr *mr;

    CHECK(fi_mr_reg(side->domain, memory->iov_base, memory->iov_len, access, 0, 0, 0, &mr, NULL));
    return mr;
}

static void post_receive(struct receive *receive, uint64_t flags)
{
    struct iovec iov = {receive->buffer, receive_size};
    struct fi_msg message = {&iov, &receive_desc, 1, FI_ADDR_UNSPEC, receive, 0};

    CHECK(fi_recvmsg(receiver.ep, &message, flags | FI_COMPLETION));
}

/* Connects the sender, which has `local`, to the receiver, which has `remote` and takes messages of
 * up to `size` bytes. Returns what libfabric chose. */
const char *efa_direct_open(const struct iovec *local, const struct iovec *remote, size_t size)
{
    struct iovec pool = {aligned_alloc(64, RECEIVES * size), RECEIVES * size};

    open_side(&sender, "efa_0-rdm");
    open_side(&receiver, "efa_1-rdm");
    introduce(&sender, &receiver);
    introduce(&receiver, &sender);
    local_desc = fi_mr_desc(register_memory(&sender, local));
    remote_key = fi_mr_key(register_memory(&receiver, remote));
    receive_desc = fi_mr_desc(register_memory(&receiver, &pool));
    receive_size = size;
    for (size_t i = 0; i < RECEIVES; i++) {
        receives[i].buffer = (char *)pool.iov_base + i * size;
        post_receive(&receives[i], 0);
    }
    return identity;
}

/* Posts and rings each of at most SENDS pieces. */
void efa_direct_post(enum operation operation, const struct piece *pieces, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        const struct piece *p = &pieces[i];
        struct fid_ep *ep = sender.ep;

        if (operation == PUT)
            CHECK(fi_write(ep, p->from, p->len, local_desc, sender.peer, (uintptr_t)p->to, remote_key, &sends[i]));
        else if (operation == GET)
            CHECK(fi_read(ep, p->to, p->len, local_desc, sender.peer, (uintptr_t)p->from, remote_key, &sends[i]));
        else if (p->len <= inject_size)
            CHECK(fi_inject(ep, p->from, p->len, sender.peer));
        else
            CHECK(fi_send(ep, p->from, p->len, local_desc, sender.peer, &sends[i]));
    }
}

static size_t read_completions(const struct side *side, struct fi_cq_msg_entry *entries)
{
    ssize_t count = fi_cq_read(side->cq, entries, POLL_BATCH);

    if (count < 0 && count != -FI_EAGAIN)
        fail("fi_cq_read", count);
    return count < 0 ? 0 : count;
}

size_t efa_direct_poll_sender(void)
{
    struct fi_cq_msg_entry entries[POLL_BATCH];

    return read_completions(&sender, entries);
}

/* Delivers what has arrived, and reposts it with one doorbell. */
size_t efa_direct_poll_receiver(deliver_fn *deliver, const void *inbox)
{
    struct fi_cq_msg_entry entries[POLL_BATCH];
    size_t count = read_completions(&receiver, entries);

    for (size_t i = 0; i < count; i++) {
        struct receive *receive = entries[i].op_context;

        deliver(inbox, receive->buffer, entries[i].len);
        post_receive(receive, i + 1 < count ? FI_MORE : 0);
    }
    return count;
}
