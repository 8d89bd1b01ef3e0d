/* The libfabric column: the provider's full protocol, called as Open MPI calls it.
 * src/column/libfabric.rs declares these functions, and srd-patterns the transfer. */

#include <stdbool.h>

#include "side.h"

enum { POLL_BATCH = 100 };

struct transfer {
    size_t partner;
    uint64_t tag;
    char *local;
    size_t remote, len;
};

struct partner {
    fi_addr_t address;
    uint64_t memory, key;
};

struct port {
    struct side side;
    struct fid_mr *mr;
    void *desc, *memory;
    size_t inject_size, outstanding, partner_count;
    struct partner *partners;
};

struct port *efa_port_open(unsigned nic, const struct iovec *memory)
{
    struct port *port = calloc(1, sizeof(*port));
    struct fi_info *hints = fi_allocinfo();
    struct fi_cq_attr cq = {.format = FI_CQ_FORMAT_MSG};

    hints->caps = FI_TAGGED | FI_RMA | FI_REMOTE_COMM;
    hints->fabric_attr->name = strdup("efa");
    hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
    open_side(&port->side, hints, nic, &cq);
    port->inject_size = port->side.info->tx_attr->inject_size;
    port->mr = register_memory(&port->side, memory);
    port->desc = fi_mr_desc(port->mr);
    port->memory = memory->iov_base;
    return port;
}

const char *efa_port_identity(const struct port *port)
{
    return port->side.identity;
}

void efa_port_connect(struct port *port, const struct port *other)
{
    port->partners = realloc(port->partners, (port->partner_count + 1) * sizeof(*port->partners));
    port->partners[port->partner_count++] =
        (struct partner){introduce(&port->side, &other->side), (uintptr_t)other->memory, fi_mr_key(other->mr)};
}

static inline bool accepted(struct port *port, ssize_t result, size_t completions)
{
    if (result == -FI_EAGAIN)
        return false;
    CHECK(result);
    port->outstanding += completions;
    return true;
}

/* Messages pass no descriptor, so the provider copies them or looks them up in its cache. */
bool efa_port_send(struct port *port, const struct transfer *t)
{
    fi_addr_t to = port->partners[t->partner].address;

    if (t->len <= port->inject_size)
        return accepted(port, fi_tinject(port->side.ep, t->local, t->len, to, t->tag), 0);
    return accepted(port, fi_tsend(port->side.ep, t->local, t->len, NULL, to, t->tag, port), 1);
}

bool efa_port_receive(struct port *port, const struct transfer *t)
{
    return accepted(port, fi_trecv(port->side.ep, t->local, t->len, NULL, FI_ADDR_UNSPEC, t->tag, 0, port), 1);
}

/* A device write completes only when its data has landed, so the completion is the flush. */
bool efa_port_put(struct port *port, const struct transfer *t)
{
    const struct partner *p = &port->partners[t->partner];

    return accepted(
        port, fi_write(port->side.ep, t->local, t->len, port->desc, p->address, p->memory + t->remote, p->key, port), 1);
}

bool efa_port_get(struct port *port, const struct transfer *t)
{
    const struct partner *p = &port->partners[t->partner];

    return accepted(
        port, fi_read(port->side.ep, t->local, t->len, port->desc, p->address, p->memory + t->remote, p->key, port), 1);
}

size_t efa_port_progress(struct port *port)
{
    struct fi_cq_msg_entry entries[POLL_BATCH];
    size_t count = read_completions(&port->side, entries, POLL_BATCH);

    port->outstanding -= count;
    return count;
}

const size_t *efa_port_outstanding(const struct port *port)
{
    return &port->outstanding;
}
