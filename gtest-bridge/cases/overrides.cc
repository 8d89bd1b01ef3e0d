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

// Upstream first sleeps for 10 ms, which comes to half an hour in the tag transfer suite.
void test_ucp_tag::wait_for_unexpected_msg(ucp_worker_h worker, double sec)
{
    const ucs_time_t deadline = ucs::get_deadline(sec);
    while (ucp_tag_unexp_is_empty(&worker->tm) && (ucs_get_time() < deadline)) {
        progress();
    }
}
