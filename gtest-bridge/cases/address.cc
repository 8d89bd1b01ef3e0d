// Device and interface addresses, as another process gets them: as bytes.
#include "plugin_test.h"

class plugin_address : public plugin_test {
protected:
    struct address {
        bytes device, iface;
    };

    void init() override
    {
        open_pair();
    }

    // Packs at an odd offset between guards, over `fill`.
    static bytes packed(size_t length, uint8_t fill, const std::function<ucs_status_t(void*)> &pack)
    {
        const size_t guard = 7;
        bytes buffer(guard + length + guard, fill);
        EXPECT_UCS_OK(pack(&buffer[guard]));
        EXPECT_EQ(bytes(guard, fill), bytes(buffer.begin(), buffer.begin() + guard));
        EXPECT_EQ(bytes(guard, fill), bytes(buffer.end() - guard, buffer.end()));
        return bytes(buffer.begin() + guard, buffer.end() - guard);
    }

    static address address_of(const entity &e, uint8_t fill = 0)
    {
        auto device = [&](void *to) { return uct_iface_get_device_address(e.iface(), (uct_device_addr_t*)to); };
        auto iface  = [&](void *to) { return uct_iface_get_address(e.iface(), (uct_iface_addr_t*)to); };
        return {packed(e.iface_attr().device_addr_len, fill, device),
                packed(e.iface_attr().iface_addr_len, fill, iface)};
    }

    // UCT's parameter structures name the two addresses alike, but for the field bits.
    template <typename Params> static Params with_address(const address &a, uint64_t field_mask)
    {
        Params params      = {};
        params.field_mask  = field_mask;
        params.device_addr = (const uct_device_addr_t*)a.device.data();
        params.iface_addr  = (const uct_iface_addr_t*)a.iface.data();
        return params;
    }

    bool is_reachable(const address &a, std::string *reason = nullptr)
    {
        char text[256] = "";
        auto params    = with_address<uct_iface_is_reachable_params_t>(
                a, UCT_IFACE_IS_REACHABLE_FIELD_DEVICE_ADDR | UCT_IFACE_IS_REACHABLE_FIELD_IFACE_ADDR |
                   UCT_IFACE_IS_REACHABLE_FIELD_DEVICE_ADDR_LENGTH | UCT_IFACE_IS_REACHABLE_FIELD_INFO_STRING |
                   UCT_IFACE_IS_REACHABLE_FIELD_INFO_STRING_LENGTH);
        params.device_addr_length = a.device.size();
        params.info_string        = text;
        params.info_string_length = sizeof(text);
        const bool reachable      = uct_iface_is_reachable_v2(m_sender->iface(), &params);
        if (reason != nullptr) {
            *reason = text;
        }
        return reachable;
    }

    static bool is_connected(uct_ep_h ep, const address &a)
    {
        auto params = with_address<uct_ep_is_connected_params_t>(
                a, UCT_EP_IS_CONNECTED_FIELD_DEVICE_ADDR | UCT_EP_IS_CONNECTED_FIELD_IFACE_ADDR);
        return uct_ep_is_connected(ep, &params);
    }

    ucs_status_t connect(const address &a, uct_ep_h *ep)
    {
        uct_ep_params_t params = {};
        params.field_mask = UCT_EP_PARAM_FIELD_IFACE | UCT_EP_PARAM_FIELD_DEV_ADDR | UCT_EP_PARAM_FIELD_IFACE_ADDR;
        params.iface      = m_sender->iface();
        params.dev_addr   = (const uct_device_addr_t*)a.device.data();
        params.iface_addr = (const uct_iface_addr_t*)a.iface.data();
        return uct_ep_create(&params, ep);
    }
};

UCS_TEST_P(plugin_address, is_the_only_srd)
{
    EXPECT_EQ(plugin_resources(), enum_resources("srd"));
}

UCS_TEST_P(plugin_address, packs_every_byte_and_no_more)
{
    const address over_zeros = address_of(*m_receiver, 0), over_ones = address_of(*m_receiver, 0xff);
    EXPECT_EQ(over_zeros.device, over_ones.device);
    EXPECT_EQ(over_zeros.iface, over_ones.iface);
    EXPECT_NE(over_zeros.iface, address_of(*m_sender).iface);
}

UCS_TEST_P(plugin_address, round_trip_reaches_its_owner_alone)
{
    const std::vector<entity*> peers = {m_sender, m_receiver, open_entity(), open_entity()};
    for (size_t i = 0; i < peers.size(); ++i) {
        ASSERT_TRUE(is_reachable(address_of(*peers[i])));
        uct_ep_h ep;
        ASSERT_UCS_OK(connect(address_of(*peers[i]), &ep));
        for (auto peer : peers) {
            EXPECT_EQ(peer == peers[i], is_connected(ep, address_of(*peer)));
        }
        send(ep, pattern(16, i));
        progress_until([&] { return !m_inbox[peers[i]].empty(); });
        flush();
        uct_ep_destroy(ep);
    }
    for (size_t i = 0; i < peers.size(); ++i) {
        EXPECT_EQ(std::vector<bytes>{pattern(16, i)}, m_inbox[peers[i]]);
    }
}

UCS_TEST_P(plugin_address, blank_address_is_refused_with_a_reason)
{
    for (uint8_t fill : {0x00, 0xff}) {
        address blank = address_of(*m_receiver);
        std::fill(blank.device.begin(), blank.device.end(), fill);
        std::fill(blank.iface.begin(), blank.iface.end(), fill);
        std::string reason;
        EXPECT_FALSE(is_reachable(blank, &reason));
        EXPECT_NE("", reason);
        EXPECT_FALSE(is_connected(m_sender->ep(0), blank));

        scoped_log_handler expected(hide_errors_logger);
        uct_ep_h ep;
        EXPECT_TRUE(UCS_STATUS_IS_ERR(connect(blank, &ep)));
    }
    establish();
}

UCS_TEST_P(plugin_address, truncated_address_is_unreachable)
{
    address cut = address_of(*m_receiver);
    while (cut.device.size() > 1) {
        cut.device.pop_back();
        EXPECT_FALSE(is_reachable(cut)) << cut.device.size() << " bytes";
    }
}

UCT_INSTANTIATE_SRD_PLUGIN_TEST_CASE(plugin_address)
