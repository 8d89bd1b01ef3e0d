// Replaces three helpers of the suite. The build makes the originals weak.
#include <common/test_helpers.h>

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

// The client-server suites skip unless an interface has RDMA-CM, which EFA lacks. Its users connect
// through UCX's TCP connection manager and then send over srd, and with this so do the cases.
bool is_rdmacm_netdev(const char *name)
{
    return std::string(name) == "lo";
}

}
