// Which payloads travel inside the send queue entry. What is right depends on the NIC.
#include "plugin_test.h"

class plugin_inline : public plugin_test {
protected:
    void open_with(const std::string &inline_size)
    {
        modify_config("IB_INLINE_SIZE", inline_size);
        open_pair();
        establish();
    }

    // Whether an operation's one entry was inline.
    bool goes_inline(const std::function<void()> &operation)
    {
        flush();
        const size_t entries = vfs_number(*m_sender, "wqes"), inlined = vfs_number(*m_sender, "inline_wqes");
        operation();
        flush();
        EXPECT_EQ(entries + 1, vfs_number(*m_sender, "wqes"));
        return vfs_number(*m_sender, "inline_wqes") > inlined;
    }

    void expect_send_boundary(size_t limit)
    {
        EXPECT_EQ(limit, vfs_number(*m_sender, "inline_size"));
        EXPECT_EQ(limit > nic().standard_inline ? 128u : 64u, vfs_number(*m_sender, "entry_size"));
        auto &inbox = m_inbox[m_receiver];
        for (size_t length = 8; length <= 130; ++length) {
            const bytes message = pattern(length, length);
            EXPECT_EQ(length <= limit, goes_inline([&] { send(m_sender->ep(0), message); })) << length << " bytes";
            progress_until([&] { return !inbox.empty(); });
            EXPECT_EQ(std::vector<bytes>{message}, inbox);
            inbox.clear();
        }
    }

    void expect_write_boundary(size_t limit)
    {
        ASSERT_EQ(nic().write, m_sender->is_caps_supported(UCT_IFACE_FLAG_PUT_SHORT));
        if (!nic().write) {
            return;
        }
        mapped_buffer target(256, *m_receiver);
        auto put = [&](const bytes &data) {
            post([&] { return uct_ep_put_short(m_sender->ep(0), data.data(), data.size(), target.addr(), target.rkey()); });
        };
        // The software device ends the process if it meets an inline write that it lacks, even an empty one.
        put(bytes());
        for (size_t length = 1; length <= 130; ++length) {
            target.memset(0);
            bytes data = pattern(length, length);
            EXPECT_EQ(length <= limit, goes_inline([&] { put(data); })) << length << " bytes";
            data.resize(target.length());
            EXPECT_EQ(0, memcmp(data.data(), target.ptr(), data.size())) << length << " bytes";
        }
    }
};

UCS_TEST_P(plugin_inline, send_at_the_standard_size)
{
    open_with(std::to_string(nic().standard_inline));
    expect_send_boundary(nic().standard_inline);
}

UCS_TEST_P(plugin_inline, send_at_a_smaller_size)
{
    open_with("17");
    expect_send_boundary(17);
}

UCS_TEST_P(plugin_inline, send_at_the_smallest_wide_size)
{
    const size_t size = std::min(nic().standard_inline + 1, nic().largest_inline);
    open_with(std::to_string(size));
    expect_send_boundary(size);
}

UCS_TEST_P(plugin_inline, send_at_the_largest_size)
{
    open_with("max");
    expect_send_boundary(nic().largest_inline);
}

UCS_TEST_P(plugin_inline, size_beyond_the_nic_is_refused_with_the_limit)
{
    modify_config("IB_INLINE_SIZE", "max");
    const entity *e = open_entity();
    modify_config("IB_INLINE_SIZE", std::to_string(nic().largest_inline + 1));

    scoped_log_handler expected(hide_errors_logger);
    uct_iface_h iface;
    ASSERT_TRUE(UCS_STATUS_IS_ERR(uct_iface_open(e->md(), e->worker(), &e->iface_params(), m_iface_config, &iface)));
    ASSERT_EQ(1u, m_errors.size());
    EXPECT_NE(std::string::npos, m_errors[0].find(std::to_string(nic().largest_inline))) << m_errors[0];
}

UCS_TEST_P(plugin_inline, write_is_never_inline_in_a_standard_entry)
{
    open_with(std::to_string(nic().standard_inline));
    expect_write_boundary(0);
}

UCS_TEST_P(plugin_inline, write_is_inline_only_where_the_nic_has_wide_entries)
{
    open_with("max");
    expect_write_boundary(nic().largest_inline > nic().standard_inline ? nic().largest_inline : 0);
}

UCT_INSTANTIATE_SRD_PLUGIN_TEST_CASE(plugin_inline)
