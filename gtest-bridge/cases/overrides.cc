// Replaces a few helpers of the suite. The build makes the originals weak.
#include <ucp/test_ucp_tag.h>
#include <uct/uct_test.h>

extern "C" {
#include <ucp/core/ucp_worker.h>
}

#include <net/if.h>

namespace ucs {

// Upstream answers true, which skips the tag transfer suite for every transport.
bool skip_hw_tm_offload()
{
    return false;
}

// Cases listen and connect on loopback only.
bool is_interface_usable(struct ifaddrs *ifa)
{
    return (ifa->ifa_flags & IFF_LOOPBACK) && (ifa->ifa_flags & IFF_UP) && is_inet_addr(ifa->ifa_addr);
}

}

// Upstream leaves srd out, so the cases that set IB_TX_MAX_BUFS skip.
bool uct_test::has_ib() const
{
    return has_rc_or_dc() || has_ud() || has_srd();
}

// Two suites ignore UCS_ERR_NO_RESOURCE from their first atomic, which waits for the handshake here.
static bool needs_handshake()
{
    const testing::TestInfo *info = testing::UnitTest::GetInstance()->current_test_info();
    const std::string name        = std::string(info->test_suite_name()) + "." + info->name();
    return name.find("srd/test_uct_stats.atomic") == 0 || name.find("srd/uct_fence_test.") == 0;
}

void uct_test::entity::connect(unsigned index, entity &other, unsigned other_index)
{
    if (check_caps(UCT_IFACE_FLAG_CONNECT_TO_EP)) {
        return connect_to_ep(index, other, other_index);
    }
    if (!check_caps(UCT_IFACE_FLAG_CONNECT_TO_IFACE)) {
        UCS_TEST_SKIP_R("cannot connect");
    }
    connect_to_iface(index, other);
    if (needs_handshake() && iface_attr().cap.atomic64.op_flags != 0) {
        mapped_buffer word(sizeof(uint64_t), 0, other);
        auto add = [&] { return uct_ep_atomic64_post(ep(index), UCT_ATOMIC_OP_ADD, 0, word.addr(), word.rkey()); };
        while (add() == UCS_ERR_NO_RESOURCE) {
            progress(), other.progress();
        }
        while (uct_iface_flush(iface(), 0, nullptr) == UCS_INPROGRESS) {
            progress(), other.progress();
        }
    }
}

// Upstream first sleeps for 10 ms, which comes to half an hour in the tag transfer suite.
void test_ucp_tag::wait_for_unexpected_msg(ucp_worker_h worker, double sec)
{
    const ucs_time_t deadline = ucs::get_deadline(sec);
    while (ucp_tag_unexp_is_empty(&worker->tm) && (ucs_get_time() < deadline)) {
        progress();
    }
}
