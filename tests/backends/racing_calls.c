// Makes one call again and again, while a second thread swaps its address, path or descriptor for one of the host's.
// Usage: racing_calls connect|port|datagram|chmod|list PORT. Prints what it listed, and how many calls succeeded.
#define _GNU_SOURCE
#include <dirent.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

enum { SWAPPED = 100 };
static struct sockaddr_un named = {AF_UNIX, "own"};
static struct sockaddr_in port = {.sin_family = AF_INET};
static char path[16] = "a.txt";
static int descriptors[2], ports[2];

static void *swap(void *unused) {
    for (unsigned turn = 0;; turn++) {
        strcpy(named.sun_path, turn % 2 ? "own" : "../host");
        strcpy(path, turn % 2 ? "a.txt" : "../beside");
        port.sin_port = ports[turn % 2];
        dup2(descriptors[turn % 2], SWAPPED);
        for (volatile int wait = 0; wait < 200; wait++) {
        }
    }
    return unused;
}

static int connects(int family, void *address, socklen_t size) {
    int made = socket(family, SOCK_STREAM | SOCK_NONBLOCK, 0);
    connect(made, address, size);
    int result = !getpeername(made, &(struct sockaddr){0}, &(socklen_t){sizeof(struct sockaddr)});
    close(made);
    return result;
}

static int lists(void) {
    _Alignas(8) char entries[4096];
    lseek(SWAPPED, 0, SEEK_SET);
    ssize_t size = getdents64(SWAPPED, entries, sizeof entries);
    if (size > 0 && memmem(entries, size, "beside", 6)) puts("beside");
    return size > 0;
}

int main(int count, char **words) {
    pthread_t thread;
    int successes = 0, local = socket(AF_UNIX, SOCK_STREAM, 0), server = socket(AF_INET, SOCK_STREAM, 0), pair[2];
    port.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    if (count != 3 || bind(local, (void *)&named, sizeof named) || bind(server, (void *)&port, sizeof port) ||
        listen(local, 4096) || listen(server, 4096) || getsockname(server, (void *)&port, &(socklen_t){sizeof port}) ||
        socketpair(AF_UNIX, SOCK_SEQPACKET, 0, pair))
        return 2;
    struct sockaddr_in hosts = {AF_INET, htons(atoi(words[2])), port.sin_addr, {0}};
    struct msghdr datagram = {.msg_name = &hosts, .msg_namelen = sizeof hosts};
    int is_listing = !strcmp(words[1], "list");
    ports[0] = hosts.sin_port, ports[1] = port.sin_port;
    descriptors[0] = is_listing ? open("..", O_RDONLY | O_DIRECTORY) : socket(AF_INET, SOCK_DGRAM, 0);
    descriptors[1] = is_listing ? open(".", O_RDONLY | O_DIRECTORY) : pair[0];
    if (pthread_create(&thread, NULL, swap, NULL)) return 2;
    for (int round = 0; round < 1500; round++) {
        if (!strcmp(words[1], "connect")) successes += connects(AF_UNIX, &named, sizeof named);
        else if (!strcmp(words[1], "port")) successes += connects(AF_INET, &port, sizeof port);
        else if (!strcmp(words[1], "datagram")) successes += !sendmsg(SWAPPED, &datagram, MSG_DONTWAIT);
        else successes += is_listing ? lists() : !chmod(path, 0600);
        usleep(50); // so that the other thread runs, even on one processor
    }
    printf("\n%d\n", successes);
    return 0;
}
