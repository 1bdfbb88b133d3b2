/* Makes system calls that no busybox applet shows the result of. See tests/support/calls.py. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <netinet/in.h>
#include <sched.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <unistd.h>

#define MARK 0x5a4d4b31

static int report(long result) {
    puts(result < 0 ? strerrorname_np(errno) : "ok");
    return result < 0;
}

/* Shows what the filters say to each NUMBER[,ARGUMENT...], and carries none of them out: our own
   filter makes a marked call fail with ENOSYS, unless an earlier one has an errno for it. */
static int filtered(char **calls) {
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[5])),
        BPF_JUMP(BPF_JMP | BPF_JEQ, MARK, 0, 1),
        BPF_STMT(BPF_RET, SECCOMP_RET_TRACE),
        BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {sizeof steps / sizeof *steps, steps};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, 2, &filter))
        return report(-1);
    for (; *calls; calls++) {
        long w[4] = {0};
        sscanf(*calls, "%ld,%ld,%ld,%ld", w, w + 1, w + 2, w + 3);
        long result = syscall(w[0], w[1], w[2], w[3], 0L, 0L, (long)MARK);
        int errno_of_call = errno;
        /* The mark must not linger in its register. */
        syscall(SYS_getpid, 0L, 0L, 0L, 0L, 0L, 0L);
        errno = errno_of_call;
        report(result);
    }
    return 0;
}

static volatile sig_atomic_t signals;

static void count(int number) {
    (void)number;
    signals++;
}

/* Renames each path to PATH.new under a timer, and prints the signals and the EINTRs. */
static int storm(int flags, char **paths) {
    struct sigaction action = {.sa_handler = count, .sa_flags = flags};
    struct itimerval timer = {{0, 200}, {0, 200}};
    int interrupted = 0;
    sigaction(SIGALRM, &action, NULL);
    setitimer(ITIMER_REAL, &timer, NULL);
    for (; *paths; paths++) {
        char target[4096];
        snprintf(target, sizeof target, "%s.new", *paths);
        while (rename(*paths, target) < 0) {
            if (errno != EINTR)
                return report(-1);
            interrupted++;
        }
    }
    setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
    printf("%d %d\n", signals, interrupted);
    return 0;
}

static int bind_port(int descriptor, const char *port) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(atoi(port))};
    return bind(descriptor, (void *)&address, sizeof address);
}

/* Prints a line once it listens on the UDP port, and then the first datagram. */
static int receive(const char *port) {
    int udp = socket(AF_INET, SOCK_DGRAM, 0);
    if (report(bind_port(udp, port)))
        return 1;
    fflush(stdout);
    char datagram[512];
    ssize_t size = recv(udp, datagram, sizeof datagram, 0);
    return size < 0 || write(STDOUT_FILENO, datagram, size) < 0;
}

int main(int count, char **words) {
    const char *verb = words[1];
    if (!strcmp(verb, "rename") && count == 4)
        return report(rename(words[2], words[3]));
    if (!strcmp(verb, "renameat2")) {
        int folder = open(words[2], O_PATH);
        return report(syscall(SYS_renameat2, folder, words[3], folder, words[4], atoi(words[5])));
    }
    if (!strcmp(verb, "storm"))
        return storm(strcmp(words[2], "restart") ? 0 : SA_RESTART, words + 3);
    if (!strcmp(verb, "filtered"))
        return filtered(words + 2);
    if (!strcmp(verb, "trace"))
        return report(ptrace(PTRACE_SEIZE, atoi(words[2]), 0, 0));
    if (!strcmp(verb, "bind"))
        return report(bind_port(socket(AF_INET, SOCK_STREAM, 0), words[2]));
    if (!strcmp(verb, "receive"))
        return receive(words[2]);
    /* Asks for the version of Landlock, as a program that confines itself does first. */
    if (!strcmp(verb, "landlock"))
        return report(syscall(SYS_landlock_create_ruleset, NULL, 0, 1));
    if (!strcmp(verb, "in_cgroup_namespace"))
        return report(unshare(CLONE_NEWCGROUP) ?: execvp(words[2], words + 2));
    return 2;
}
