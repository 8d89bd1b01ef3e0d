// Order across a fence. UCX's own fence suite covers atomics alone.
#include "plugin_test.h"

class plugin_fence : public plugin_test {
protected:
    static const size_t ROUNDS = 300, PIECES = 12, PIECE = 64;

    void init() override
    {
        open_pair();
        m_sender->connect_to_iface(1, *m_receiver);
        if (!nic().write) {
            UCS_TEST_SKIP_R("the NIC has no RDMA write");
        }
        m_source.reset(new mapped_buffer(PIECES * PIECE, *m_sender));
        m_target.reset(new mapped_buffer(PIECES * PIECE, *m_receiver));
    }

    void cleanup() override
    {
        m_source.reset();
        m_target.reset();
        plugin_test::cleanup();
    }

    // Writes the whole source through endpoint 0, by every kind of put.
    void put_pieces()
    {
        uct_ep_h ep = m_sender->ep(0);
        auto pack   = [](void *to, void *from) {
            memcpy(to, from, PIECE);
            return PIECE;
        };
        for (size_t piece = 0; piece < PIECES; ++piece) {
            void *from        = UCS_PTR_BYTE_OFFSET(m_source->ptr(), piece * PIECE);
            const uint64_t to = m_target->addr() + piece * PIECE;
            uct_iov_t iov     = {from, PIECE, m_source->memh(), 0, 1};
            post([&]() -> ssize_t {
                switch (piece % 3) {
                case 0:
                    return uct_ep_put_short(ep, from, PIECE, to, m_target->rkey());
                case 1:
                    return uct_ep_put_bcopy(ep, pack, from, to, m_target->rkey());
                default:
                    return uct_ep_put_zcopy(ep, &iov, 1, to, m_target->rkey(), nullptr);
                }
            });
        }
    }

    // Each round puts new data, fences, and runs `after`, which gives the data as it then saw it.
    void expect_order(const std::function<ucs_status_t()> &fence, const std::function<bytes()> &after)
    {
        for (size_t round = 0; round < ROUNDS; ++round) {
            const bytes data = pattern(m_source->length(), round);
            memcpy(m_source->ptr(), data.data(), data.size());
            put_pieces();
            ASSERT_UCS_OK(fence());
            ASSERT_TRUE(data == after()) << "round " << round;
            flush();
        }
    }

    // The target as the handler of a message from `ep` finds it.
    bytes target_on_arrival(uct_ep_h ep)
    {
        auto look = [](void *arg, void*, size_t, unsigned) {
            auto self  = static_cast<plugin_fence*>(arg);
            auto first = static_cast<uint8_t*>(self->m_target->ptr());
            self->m_seen.assign(first, first + self->m_target->length());
            return UCS_OK;
        };
        m_seen.clear();
        ASSERT_UCS_OK(uct_iface_set_am_handler(m_receiver->iface(), AM_ID, look, this, 0));
        send(ep, bytes(8));
        progress_until([&] { return !m_seen.empty(); });
        return m_seen;
    }

    ucs_status_t fence_endpoint()
    {
        return uct_ep_fence(m_sender->ep(0), 0);
    }

    std::unique_ptr<mapped_buffer> m_source, m_target;
    bytes                          m_seen;
};

UCS_TEST_P(plugin_fence, put_fence_send)
{
    expect_order([&] { return fence_endpoint(); }, [&] { return target_on_arrival(m_sender->ep(0)); });
}

UCS_TEST_P(plugin_fence, put_fence_send_with_inline_writes, "IB_INLINE_SIZE=max")
{
    expect_order([&] { return fence_endpoint(); }, [&] { return target_on_arrival(m_sender->ep(0)); });
}

UCS_TEST_P(plugin_fence, put_interface_fence_send_on_another_endpoint)
{
    expect_order([&] { return uct_iface_fence(m_sender->iface(), 0); },
                 [&] { return target_on_arrival(m_sender->ep(1)); });
}

UCS_TEST_P(plugin_fence, put_fence_get)
{
    expect_order([&] { return fence_endpoint(); }, [&] {
        bytes read(m_target->length());
        uct_completion_t done = {[](uct_completion_t*) {}, 1, UCS_OK};
        post([&] {
            return uct_ep_get_bcopy(m_sender->ep(0), (uct_unpack_callback_t)memcpy, read.data(), read.size(),
                                    m_target->addr(), m_target->rkey(), &done);
        });
        progress_until([&] { return done.count == 0; });
        return read;
    });
}

UCS_TEST_P(plugin_fence, put_and_atomic_fence_atomic)
{
    uct_ep_h ep = m_sender->ep(0);
    for (uint64_t round = 0; round < ROUNDS; ++round) {
        uint64_t fetched = 0, sum = 3 * round;
        uct_completion_t done = {[](uct_completion_t*) {}, 1, UCS_OK};
        post([&] { return uct_ep_put_short(ep, &sum, sizeof(sum), m_target->addr(), m_target->rkey()); });
        ASSERT_UCS_OK(fence_endpoint());
        post([&] { return uct_ep_atomic64_post(ep, UCT_ATOMIC_OP_ADD, 1, m_target->addr(), m_target->rkey()); });
        ASSERT_UCS_OK(fence_endpoint());
        post([&] {
            return uct_ep_atomic64_fetch(ep, UCT_ATOMIC_OP_ADD, 0, &fetched, m_target->addr(), m_target->rkey(), &done);
        });
        progress_until([&] { return done.count == 0; });
        ASSERT_EQ(sum + 1, fetched);
    }
}

UCT_INSTANTIATE_SRD_PLUGIN_TEST_CASE(plugin_fence)
