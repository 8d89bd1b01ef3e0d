/* The efa-direct column. src/column/efa_direct.rs declares these functions, and payload.rs the piece. */

#include "side.h"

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

typedef void deliver_fn(const void *inbox, const char *data, size_t len);

static struct side sender, receiver;
static struct fi_context2 sends[SENDS];
static struct receive receives[RECEIVES];
static size_t inject_size, receive_size;
static void *local_desc, *receive_desc;
static uint64_t remote_key;
static fi_addr_t receiver_address;

/* With the plainest completion that has a length. */
static void open_direct(struct side *side, unsigned nic)
{
    struct fi_info *hints = fi_allocinfo();
    struct fi_cq_attr cq = {.format = FI_CQ_FORMAT_MSG, .size = RECEIVES + SENDS};

    hints->caps = FI_MSG | FI_RMA;
    hints->mode = FI_CONTEXT2 | FI_RX_CQ_DATA;
    hints->fabric_attr->name = strdup("efa-direct");
    hints->domain_attr->mr_mode = FI_MR_LOCAL;
    hints->tx_attr->size = SENDS;
    hints->rx_attr->size = RECEIVES;
    open_side(side, hints, nic, &cq);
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

    open_direct(&sender, 0);
    open_direct(&receiver, 1);
    inject_size = sender.info->tx_attr->inject_size;
    receiver_address = introduce(&sender, &receiver);
    introduce(&receiver, &sender);
    local_desc = fi_mr_desc(register_memory(&sender, local));
    remote_key = fi_mr_key(register_memory(&receiver, remote));
    receive_desc = fi_mr_desc(register_memory(&receiver, &pool));
    receive_size = size;
    for (size_t i = 0; i < RECEIVES; i++) {
        receives[i].buffer = (char *)pool.iov_base + i * size;
        post_receive(&receives[i], 0);
    }
    return sender.identity;
}

/* Posts and rings each of at most SENDS pieces. */
void efa_direct_post(enum operation operation, const struct piece *pieces, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        const struct piece *p = &pieces[i];
        struct fid_ep *ep = sender.ep;

        if (operation == PUT)
            CHECK(fi_write(ep, p->from, p->len, local_desc, receiver_address, (uintptr_t)p->to, remote_key, &sends[i]));
        else if (operation == GET)
            CHECK(fi_read(ep, p->to, p->len, local_desc, receiver_address, (uintptr_t)p->from, remote_key, &sends[i]));
        else if (p->len <= inject_size)
            CHECK(fi_inject(ep, p->from, p->len, receiver_address));
        else
            CHECK(fi_send(ep, p->from, p->len, local_desc, receiver_address, &sends[i]));
    }
}

size_t efa_direct_poll_sender(void)
{
    struct fi_cq_msg_entry entries[POLL_BATCH];

    return read_completions(&sender, entries, POLL_BATCH);
}

/* Delivers what has arrived, and reposts it with one doorbell. */
size_t efa_direct_poll_receiver(deliver_fn *deliver, const void *inbox)
{
    struct fi_cq_msg_entry entries[POLL_BATCH];
    size_t count = read_completions(&receiver, entries, POLL_BATCH);

    for (size_t i = 0; i < count; i++) {
        struct receive *receive = entries[i].op_context;

        deliver(inbox, receive->buffer, entries[i].len);
        post_receive(receive, i + 1 < count ? FI_MORE : 0);
    }
    return count;
}
