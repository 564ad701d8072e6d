/* Starts a thread, forks and execs, for debuggers to follow. With "wait", it idles instead. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

volatile int secret = 7;

void after_exec(int inherited) { printf("=> child %d\n", inherited); }

void *in_thread(void *unused) { return unused; }

void tick(void) { usleep(20000); }

static void *rest(void *unused) {
    sleep(600);
    return unused;
}

static void fork_and_exec(const char *program) {
    char value[16];
    snprintf(value, sizeof value, "%d", secret);
    pid_t child = fork();
    if (child == 0) {
        execl(program, program, "child", value, (char *)NULL);
        _exit(1);
    }
    waitpid(child, NULL, 0);
}

int main(int count, char **arguments) {
    pthread_t thread;
    if (count == 3) {
        after_exec(atoi(arguments[2]));
        return 0;
    }
    if (count == 2 && strcmp(arguments[1], "wait") == 0) {
        prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
        for (int started = 0; started < 12; started++)
            pthread_create(&thread, NULL, rest, NULL);
        puts("ready");
        fflush(stdout);
        for (int round = 0; round < 30000 && secret == 7; round++)
            tick();
    } else {
        pthread_create(&thread, NULL, in_thread, NULL);
        pthread_join(thread, NULL);
    }
    fork_and_exec(arguments[0]);
    return 0;
}
