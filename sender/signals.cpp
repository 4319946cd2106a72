#include "sender/signals.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <csignal>
#include <exception>
#include <initializer_list>

#include <sys/prctl.h>
#include <sys/signalfd.h>

namespace outbox::signals {
namespace {

// Without SIGXFSZ, a write past the file size limit fails like one to a full disk.
constexpr std::array ignored = {SIGINT, SIGHUP, SIGPIPE, SIGUSR1, SIGUSR2, SIGALRM, SIGXFSZ};
constexpr std::array not_fatal = {SIGCHLD, SIGCONT, SIGURG, SIGWINCH, SIGTSTP, SIGTTIN, SIGTTOU};

sigset_t set_of(std::initializer_list<int> numbers) {
    sigset_t set;
    sigemptyset(&set);
    for (const int number : numbers)
        sigaddset(&set, number);
    return set;
}

void on_fatal_signal(int number) {
    if (number == SIGQUIT) // an immediate shutdown, which the server has logged
        _exit(0);
    std::array<char, 16> digits{};
    const char* end = std::to_chars(digits.begin(), digits.end(), number).ptr;
    give_up("stopped by signal ", {digits.data(), end});
}

// So that the handler also runs when the stack has overflowed.
void use_spare_stack() {
    thread_local std::array<char, std::size_t{64} * 1024> spare;
    stack_t stack{};
    if (sigaltstack(nullptr, &stack) == 0 && (stack.ss_flags & SS_DISABLE) == 0)
        return;
    stack = {.ss_sp = spare.data(), .ss_flags = 0, .ss_size = spare.size()};
    sigaltstack(&stack, nullptr);
}

} // namespace

Descriptor install() {
    const sigset_t terminate = set_of({SIGTERM});
    pthread_sigmask(SIG_SETMASK, &terminate, nullptr);
    use_spare_stack();

    for (int number = 1; number <= SIGRTMAX; ++number) {
        if (std::ranges::count(not_fatal, number) > 0)
            continue;
        struct sigaction action {};
        action.sa_handler = std::ranges::count(ignored, number) > 0 ? SIG_IGN : on_fatal_signal;
        action.sa_flags = SA_ONSTACK;
        sigaction(number, &action, nullptr); // fails for those that cannot be caught
    }
    // The exception's text is left out: nobody has checked it for secrets.
    std::set_terminate([] { give_up("stopped by an unexpected exception"); });
    prctl(PR_SET_PDEATHSIG, SIGTERM);

    Descriptor descriptor(signalfd(-1, &terminate, SFD_NONBLOCK | SFD_CLOEXEC));
    if (!descriptor)
        throw system_failure("watch for SIGTERM");
    return descriptor;
}

void catch_faults_in_this_thread() {
    use_spare_stack();
    const sigset_t faults = set_of({SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGSYS, SIGABRT});
    pthread_sigmask(SIG_UNBLOCK, &faults, nullptr);
}

void give_up(std::string_view reason, std::string_view detail) {
    std::array<char, 512> line{};
    std::size_t size = 0;
    for (const std::string_view part : {std::string_view("pg_outbox_sender: "), reason, detail})
        size += part.copy(line.data() + size, line.size() - 1 - size);
    line[size++] = '\n';
    [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, line.data(), size);
    _exit(0);
}

} // namespace outbox::signals
