// Replaces three helpers of the suite. The build makes the originals weak.
#include <uct/uct_test.h>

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
