/* The demo's program. With an argument it only waits, as a bystander that is none of the agent's business. */
#include <stdio.h>
#include <sys/prctl.h>

volatile int balance = 100;

void report(void) { printf("balance %d\n", balance); }

int main(int count, char **arguments) {
    (void)arguments;
    if (count > 1) {
        /* So that it is the guard that protects it, and not Yama. */
        prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
        while (getchar() != EOF) {
            report();
            fflush(stdout);
        }
    }
    report();
    return 0;
}
