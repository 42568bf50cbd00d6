// Holds a simulated pendulum at a lean, under the policy of examples/pendulum.py. Serve that with
// `tempoact serve` (docs/integrations.md has the command), and run: pendulum [ADDRESS [SECONDS [KEY]]]

#include <chrono>
#include <cmath>
#include <cstdio>
#include <tempoact/client.hpp>
#include <thread>

struct Pendulum {
    double angle = 0.5;
    double speed = 0;

    bool has_fallen() const { return std::abs(angle) > 1.2; }

    void observe(double* readings) const {
        readings[0] = std::cos(angle);
        readings[1] = std::sin(angle);
        readings[2] = speed;
    }

    void advance(double torque, double seconds) {
        speed += (7.5 * std::sin(angle) + 3 * torque) * seconds;
        angle += speed * seconds;
    }
};

int main(int argc, char** argv) try {
    const double seconds = argc > 2 ? std::stod(argv[2]) : 6;
    tempoact::ClientOptions connection;
    connection.key = argc > 3 ? argv[3] : "";
    tempoact::Client client(argc > 1 ? argv[1] : "tcp://127.0.0.1:5870", connection);

    tempoact::Value observation = tempoact::Array::zeros<double>({3});
    double* readings = observation.as<tempoact::Array>().data<double>();
    tempoact::ControlOptions options;
    options.prefetch = 30;
    options.fallback = {0.0};
    options.reopen = true;
    tempoact::ControlLoop loop = client.control(observation, options);

    Pendulum pendulum;
    pendulum.observe(readings);
    loop.prime(observation);
    const auto start = std::chrono::steady_clock::now();
    for (int step = 1; step <= seconds * loop.rate() && !pendulum.has_fallen(); ++step) {
        pendulum.observe(readings);
        const tempoact::Tick tick = loop.tick(observation);
        if (tick.error) std::fprintf(stderr, "%s\n", tick.error->what());
        pendulum.advance(tick.action[0], 1 / loop.rate());
        std::this_thread::sleep_until(start + std::chrono::duration<double>(step / loop.rate()));
    }
    std::printf("%s at %.2f rad\n", pendulum.has_fallen() ? "fell" : "stayed up", pendulum.angle);
    return pendulum.has_fallen();
} catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 2;
}
