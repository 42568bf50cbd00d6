// Times one feature through the C++ client, and prints the median in seconds and the calls made.
#include <algorithm>
#include <chrono>
#include <iostream>
#include <tempoact/client.hpp>

using tempoact::Array;

// The inputs of models.py.
tempoact::Map input_of(const std::string& name) {
    tempoact::Map input{{"joints", Array::zeros<double>({14})}, {"grip", Array::zeros<float>({2})}};
    input.emplace("task", name == "5.5 MB out" ? "look" : "fold the towel");
    for (int number = 0; name == "200 arrays" && number < 198; ++number) {
        input.emplace("sensor" + std::to_string(number), Array::zeros<double>({6}));
    }
    for (const char* camera : {"left", "right"}) {
        if (name == "5.5 MB in") input.emplace(camera, Array::zeros<std::uint8_t>({720, 1280, 3}));
    }
    return input;
}

double now_s() {
    const auto now = std::chrono::steady_clock::now().time_since_epoch();
    return std::chrono::duration<double>(now).count();
}

int main(int count, char** arguments) {
    if (count != 5) return 2;
    const tempoact::Client client(arguments[1]);
    const std::string feature = arguments[2];
    const tempoact::Value input = input_of(arguments[3]);
    tempoact::Session session = client.open();
    session.step(input);

    std::vector<double> times_s;
    for (const double until = now_s() + std::stod(arguments[4]); now_s() < until || times_s.empty();) {
        const double started_at = now_s();
        if (feature == "open") {
            client.open();
        } else {
            session.step(input);
        }
        times_s.push_back(now_s() - started_at);
    }
    std::sort(times_s.begin(), times_s.end());
    std::cout << times_s[times_s.size() / 2] << ' ' << times_s.size() << '\n';
}
