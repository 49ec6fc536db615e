/* Shares a few teams of OpenMP threads among any number of callers.
 *
 * OpenMP gives each thread that starts a parallel region workers of its own, for as long as that
 * thread lives. So only SEATS callers ever start one; the rest hand their work to a leader, which
 * is a thread of ours. Teams take turns, so that few more threads run than there are CPUs. */
#include "runtime.h"

#include <ctype.h>
#include <pthread.h>

#include "openmp.h"

/* For the main thread and one other, which so pay for no handover. */
enum { SEATS = 2 };
/* Threads at work for each CPU. With 1, a short call would wait for every step of a long one. */
enum { CROWDING = 2 };

typedef struct {
    void (*work)(void *, int);
    void *argument;
    int size, started;
    float_mode mode;
} errand;

typedef struct leader {
    pthread_cond_t changed;
    errand *errand; /* null while it is idle */
    int size;       /* of its latest team */
    struct leader *next;
} leader;

typedef struct waiter {
    pthread_cond_t called;
    struct waiter *next;
} waiter;

static struct shared {
    pthread_mutex_t lock;
    int callers, working, seated; /* callers that want a team, threads in teams, and seats taken */
    waiter *queue;
    leader *idle;
} pool = {PTHREAD_MUTEX_INITIALIZER};
static int cpus = 1;
static pthread_key_t seat;
static _Thread_local int team_size = 1; /* as this thread last left its team */

/* As libgomp reads it; 0 for the system's default. */
static size_t worker_stack_bytes(void) {
    char *unit, *text = getenv("OMP_STACKSIZE") ?: getenv("GOMP_STACKSIZE") ?: "0";
    size_t amount = strtoull(text, &unit, 10);
    const int letter = tolower(unit[strspn(unit, " ")]);
    return amount << (letter == 'b' ? 0 : letter == 'm' ? 20 : letter == 'g' ? 30 : 10);
}

static void *pass(void *gate) {
    pthread_mutex_lock(gate);
    pthread_mutex_unlock(gate);
    return NULL;
}

static int can_start(int count) {
    pthread_t threads[count];
    pthread_mutex_t gate = PTHREAD_MUTEX_INITIALIZER;
    pthread_attr_t attributes;
    int started = 0;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, worker_stack_bytes()); /* which refuses 0 */
    pthread_mutex_lock(&gate);
    while (started < count && !pthread_create(&threads[started], &attributes, pass, &gate))
        started++;
    pthread_mutex_unlock(&gate);
    for (int i = 0; i < started; i++) pthread_join(threads[i], NULL);
    pthread_attr_destroy(&attributes);
    return started == count;
}

/* libgomp ends the process if it cannot start a thread, so we try first. We try twice as many,
 * since one that has been joined still counts against a limit on processes for a moment. */
static int gather(int size) {
    if (size > team_size) {
        pthread_mutex_lock(&pool.lock); /* or two teams could count on the same room */
        const int fits = can_start(2 * (size - team_size));
        if (fits) {
#pragma omp parallel num_threads(size)
            __asm__ volatile("");
        }
        pthread_mutex_unlock(&pool.lock);
        if (!fits) return 0;
    }
    return team_size = size;
}

static void carry_out(errand *e) {
    if ((e->started = gather(e->size))) e->work(e->argument, e->size);
}

static void *lead(void *self) {
    leader *me = self;
    for (pthread_mutex_lock(&pool.lock);; pthread_cond_signal(&me->changed)) {
        while (!me->errand) pthread_cond_wait(&me->changed, &pool.lock);
        pthread_mutex_unlock(&pool.lock);
        swap_float_mode(me->errand->mode);
        carry_out(me->errand);
        pthread_mutex_lock(&pool.lock);
        me->errand = NULL;
    }
    return NULL;
}

/* From here to `with_team`, functions are called with the lock held. */

/* One with a team of this size if there is one, since libgomp resizes by restarting threads. */
static leader *take_leader(int size) {
    leader **link = &pool.idle, *found;
    while (*link && (*link)->size != size && (*link)->next) link = &(*link)->next;
    if ((found = *link)) {
        *link = found->next;
    } else if ((found = calloc(1, sizeof *found))) {
        pthread_t thread;
        pthread_cond_init(&found->changed, NULL);
        if (pthread_create(&thread, NULL, lead, found)) return free(found), NULL;
        pthread_detach(thread);
    }
    return found;
}

static void hand_over(errand *e) {
    leader *chosen = take_leader(e->size);
    if (!chosen) return;
    chosen->errand = e, chosen->size = e->size;
    pthread_cond_signal(&chosen->changed);
    while (chosen->errand) pthread_cond_wait(&chosen->changed, &pool.lock);
    chosen->next = pool.idle, pool.idle = chosen;
}

static int has_seat(void) {
    if (!pthread_getspecific(seat) && pool.seated < SEATS)
        pool.seated += !pthread_setspecific(seat, &pool);
    return pthread_getspecific(seat) != NULL;
}

static int has_room(int size) { return pool.working + size <= CROWDING * most(cpus, size); }

static void call_next(void) {
    if (pool.queue) pthread_cond_signal(&pool.queue->called);
}

static void await_turn(int size) {
    waiter me = {PTHREAD_COND_INITIALIZER}, **last = &pool.queue;
    while (*last) last = &(*last)->next;
    *last = &me;
    while (pool.queue != &me || !has_room(size)) pthread_cond_wait(&me.called, &pool.lock);
    pool.queue = me.next, pool.working += size;
    pthread_cond_destroy(&me.called);
    call_next();
}

int with_team(int size, int needed, void (*work)(void *, int), void *argument) {
    errand e = {work, argument, size, .mode = get_float_mode()};
    pthread_mutex_lock(&pool.lock);
    /* Callers enough to keep the CPUs busy get most done by themselves, with no barriers. */
    const int crowded = ++pool.callers > most(cpus / 2, 1);
    if (needed || !crowded) {
        await_turn(size);
        if (has_seat()) {
            pthread_mutex_unlock(&pool.lock);
            carry_out(&e);
            pthread_mutex_lock(&pool.lock);
        } else hand_over(&e);
        pool.working -= size;
        call_next();
    }
    if (!e.started && !needed) {
        pthread_mutex_unlock(&pool.lock);
        work(argument, 1);
        pthread_mutex_lock(&pool.lock);
    }
    pool.callers--;
    pthread_mutex_unlock(&pool.lock);
    return e.started || (crowded && !needed);
}

static void leave_seat(void *unused) {
    pthread_mutex_lock(&pool.lock);
    pool.seated--;
    pthread_mutex_unlock(&pool.lock);
}

/* A forked child has only the thread that forked. */
static void forget_the_others(void) {
    pool = (struct shared){PTHREAD_MUTEX_INITIALIZER, .seated = pthread_getspecific(seat) != NULL};
}

void ops_begin_teams(int usable_cpus) {
    cpus = usable_cpus;
    pthread_key_create(&seat, leave_seat);
    pthread_atfork(NULL, NULL, forget_the_others);
}

int ops_default_threads(void) { return omp_get_max_threads(); }
int ops_thread_limit(void) { return omp_get_thread_limit(); }

/* oneDNN leaves work undone if its team is smaller than it asked for, hence no dynamic teams. */
int ops_swap_threads(int threads) {
    int previous = omp_get_max_threads();
    omp_set_dynamic(0);
    omp_set_num_threads(threads);
    return previous;
}

/* Weak, because the copy of libgomp that another package loaded first may be too old for it. */
#if defined(_OPENMP) && defined(__linux__)
#pragma weak omp_pause_resource_all
void ops_stop_workers(void) {
    if (omp_pause_resource_all) omp_pause_resource_all(omp_pause_soft);
    team_size = 1;
}
#else
void ops_stop_workers(void) {}
#endif
