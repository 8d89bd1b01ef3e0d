// The fixture of our own cases: a sender and a receiver on the plugin, and numbered messages.
#pragma once

#include <uct/uct_test.h>

#include <functional>

class plugin_test : public uct_test {
public:
    // The srd resources of the plugin, without any of the built-in.
    static std::vector<const resource*> plugin_resources();

protected:
    using bytes = std::vector<uint8_t>;
    static const uint8_t AM_ID = 5;

    // What libefa says about the NIC, independently of the plugin.
    struct nic_limits {
        size_t standard_inline, largest_inline;
        bool   read, write;
    };

    void cleanup() override;

    // Opens `m_sender` and `m_receiver`, and connects them by endpoint 0.
    void open_pair();
    // An interface whose messages and errors the fixture records.
    entity *open_entity();
    nic_limits nic() const;

    // One of the plugin's files in UCX's VFS.
    static std::string vfs_value(const entity &e, const std::string &file);
    static size_t vfs_number(const entity &e, const std::string &file);

    static bytes pattern(size_t length, uint64_t seed);
    void progress_until(const std::function<bool()> &done);
    // Repeats an operation while it finds no resource, and expects it to be taken.
    void post(const std::function<ssize_t()> &operation);
    // Sends at least 8 bytes by am_short.
    void send(uct_ep_h ep, const bytes &message);
    // One round trip, after which packets of endpoint 0 carry the short header.
    void establish();

    entity *m_sender   = nullptr;
    entity *m_receiver = nullptr;
    std::map<const entity*, std::vector<bytes>> m_inbox;
    std::vector<uct_ep_h> m_failed_eps;
};

// Instantiates a suite as srd/SUITE for each NIC that the plugin serves.
#define UCT_INSTANTIATE_SRD_PLUGIN_TEST_CASE(suite) \
    INSTANTIATE_TEST_SUITE_P(srd, suite, testing::ValuesIn(plugin_test::plugin_resources()));
