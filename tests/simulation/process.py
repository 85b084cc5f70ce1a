"""A simulated process. Its main thread is a generator that yields seconds to sleep, or None to wait for a wake-up."""


class Process:
    def __init__(self, job, main):
        self.alive = True
        self._clock, self._main = job.clock, main
        self._turn, self._waiting = 0, False
        self._clock.after(0, self._go_on, 0)

    def wake(self):
        if self._waiting:
            self._waiting = False
            self._clock.after(0, self._go_on, self._turn)

    def throw(self, error):
        self._go_on(self._turn, error)

    def _go_on(self, turn, error=None):
        if not self.alive or turn != self._turn:
            return
        self._turn += 1
        self._waiting = False
        seconds = self._main.throw(error) if error else next(self._main, None)
        if seconds is None:
            self._waiting = True
        else:
            self._clock.after(seconds, self._go_on, self._turn)
