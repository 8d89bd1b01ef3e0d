/* Preloaded by the demo and the tests, this confines listeners to the loopback interface.
 * ucx_perftest and the MPI launchers bind to every interface and have no option against it. */
#define _GNU_SOURCE
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

int bind(int fd, __CONST_SOCKADDR_ARG address, socklen_t length)
{
    const struct sockaddr *asked = address.__sockaddr__;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;

    if (length >= sizeof(v4) && asked->sa_family == AF_INET) {
        v4 = *address.__sockaddr_in__;
        v4.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
        return syscall(SYS_bind, fd, &v4, sizeof(v4));
    }
    if (length >= sizeof(v6) && asked->sa_family == AF_INET6) {
        v6 = *address.__sockaddr_in6__;
        v6.sin6_addr = in6addr_loopback;
        return syscall(SYS_bind, fd, &v6, sizeof(v6));
    }
    return syscall(SYS_bind, fd, asked, length);
}
