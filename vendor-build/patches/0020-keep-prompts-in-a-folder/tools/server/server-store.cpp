#include "server-store.h"

#include "log.h"

#define XXH_INLINE_ALL
#include "hash/xxhash/xxhash.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cinttypes>
#include <cstring>
#include <fstream>
#include <regex>
#include <thread>
#include <utility>

namespace fs = std::filesystem;

namespace {

// a file is: FORMAT, the head's size, the head's checksum, the head, the states, their checksum
constexpr uint64_t FORMAT      = 0x32'65'72'6f'74'73'73'6c; // "lsstore2"
constexpr uint64_t FORMAT_SWA  = 0x32'77'64'6e'77'73'73'6c; // "lsswndw2", the same for a sliding window
constexpr int32_t  MIN_TOKENS  = 32;
constexpr char     PARTIAL[]   = "saving.partial";
constexpr size_t   MAX_FILES   = 512;
constexpr size_t   CHUNK       = 16 << 20;   // the bytes between two heartbeats
constexpr int64_t  REST        = 49;         // times as long as a save takes
constexpr int64_t  T_LOOK      = 1'000'000;  // while a save waits its turn, a better one may come
constexpr int64_t  T_WAIT_LOCK = 10'000'000;

struct descriptor {
    const int fd;
    descriptor(const fs::path & path, int flags) : fd(open(path.c_str(), flags | O_CLOEXEC, 0600)) {}
    ~descriptor() { if (fd >= 0) close(fd); }
};

struct mapping {
    const uint8_t * data = nullptr;
    size_t          size = 0;

    explicit mapping(const fs::path & path) {
        descriptor file(path, O_RDONLY);
        struct stat status;
        if (fstat(file.fd, &status) == 0 && status.st_size > 0) {
            void * start = mmap(nullptr, status.st_size, PROT_READ, MAP_PRIVATE, file.fd, 0);
            if (start != MAP_FAILED) {
                data = (const uint8_t *) start;
                size = status.st_size;
            }
        }
    }
    ~mapping() { if (data) munmap((void *) data, size); }
};

struct reader {
    const uint8_t * at;
    const uint8_t * end;

    const uint8_t * take(size_t size) {
        if (size > size_t(end - at)) {
            throw std::runtime_error("it is cut short");
        }
        at += size;
        return at - size;
    }
    template <typename T> T get() {
        T value;
        std::memcpy(&value, take(sizeof(T)), sizeof(T));
        return value;
    }
};

template <typename T> void put(std::string & out, T value) {
    out.append((const char *) &value, sizeof(T));
}

// a state is only for its owner and its adapter scales, so its file's name starts with those
std::string scope_of(const std::string & owner, const std::vector<common_adapter_lora_info> & lora) {
    std::string text = owner + '\n';
    for (const auto & adapter : lora) {
        put(text, adapter.scale);
    }
    const auto sum = XXH3_128bits(text.data(), text.size());
    return string_format("%016" PRIx64 "%016" PRIx64 "-", (uint64_t) sum.high64, (uint64_t) sum.low64);
}

void read_head(server_store::entry & saved, const mapping & file, bool has_mtmd, bool has_window) {
    reader in { file.data, file.data + file.size };
    const auto format = in.get<uint64_t>();
    const auto n_head = in.get<uint64_t>();
    saved.sum = in.get<uint64_t>();
    const uint8_t * start = in.take(n_head);
    if ((format != FORMAT && format != FORMAT_SWA) || saved.sum != XXH3_64bits(start, n_head)) {
        throw std::runtime_error("its checksum is wrong");
    }
    saved.offset = in.at - file.data;
    saved.size   = file.size;

    reader head { start, start + n_head };
    saved.t_token               = head.get<double>();
    saved.prompt.origin.n_asked = head.get<int32_t>();
    saved.prompt.origin.pos_min = head.get<llama_pos>();
    for (auto n = head.get<uint64_t>(); n > 0; n--) {
        auto ckpt = std::make_shared<common_prompt_checkpoint>();
        ckpt->n_tokens = head.get<int64_t>();
        ckpt->pos_min  = head.get<llama_pos>();
        ckpt->pos_max  = head.get<llama_pos>();
        saved.prompt.checkpoints.push_back(ckpt);
    }
    for (size_t n = 2 + 3 * saved.prompt.checkpoints.size(); n > 0; n--) {
        saved.blobs.push_back(head.get<uint64_t>());
    }
    llama_tokens packed((head.end - head.at) / sizeof(llama_token));
    std::memcpy(packed.data(), head.at, packed.size() * sizeof(llama_token));
    saved.prompt.tokens = server_tokens::deserialize(packed, has_mtmd);

    // servers that wrote a window as FORMAT could compute with a part of that window missing.
    // nothing in a file shows whether that happened, unless it still has its first position
    if (has_window && format == FORMAT && saved.prompt.origin.pos_min > 0) {
        throw std::runtime_error("an earlier release may have computed its sliding window wrongly");
    }
}

// the parent may hold other people's files, so only a folder named like v2-HASH counts as a sibling
bool is_a_store(const std::string & name) {
    static const std::regex ours("v[0-9]+-[0-9a-f]{32}(-[0-9a-f]+)*");
    return std::regex_match(name, ours);
}

void discard(const fs::path & path, const char * why) {
    SRV_WRN("a saved prompt was not restored: %s\n", why);
    unlink(path.c_str());
}

void set_time(const fs::path & path, fs::file_time_type time) {
    std::error_code ignored;
    fs::last_write_time(path, time, ignored);
}

} // namespace

server_store::server_store(const std::string & folder, std::atomic<uint64_t> & heartbeat)
    : folder(fs::absolute(folder)), heartbeat(heartbeat), t_saved(ggml_time_us()) {}

// in a place that all may write to, a folder that was deleted can come back as somebody else's
bool server_store::is_ours() const {
    struct stat status;
    return lstat(folder.c_str(), &status) == 0 && S_ISDIR(status.st_mode) && status.st_uid == geteuid();
}

int32_t server_store::n_usable(const server_prompt & prompt, llama_pos pos_min, const server_tokens & tokens) const {
    const int32_t n_prefix = prompt.tokens.get_common_prefix(tokens);
    return n_prefix ? prompt.get_reuse(n_prefix, true, n_swa, pos_min).n_past : 0;
}

std::vector<const server_store::entry *> server_store::entries(const std::string & scope) {
    std::map<std::string, entry> present;
    std::vector<const entry *>   found;
    std::error_code error;
    for (fs::directory_iterator it(folder, error), end; !error && it != end; it.increment(error)) {
        const std::string name = it->path().filename();
        const bool is_wanted = name.rfind(scope, 0) == 0 && it->path().extension() == ".bin";
        if (auto known = index.extract(name)) {
            present.insert(std::move(known));
        } else if (is_wanted && is_ours()) {
            try {
                const mapping file(it->path());
                entry saved;
                saved.path = it->path();
                if (file.data) {
                    read_head(saved, file, has_mtmd, has_window);
                    present.emplace(name, std::move(saved));
                }
            } catch (const std::exception & e) {
                discard(it->path(), e.what());
            }
        }
        if (is_wanted && present.count(name)) {
            found.push_back(&present.at(name));
        }
    }
    index.swap(present);
    return found;
}

const server_store::entry * server_store::find(const server_prompt & in_slot, llama_pos pos_min, const server_task & task, int32_t n_ctx) {
    const int32_t n_own = n_usable(in_slot, pos_min, task.tokens);
    if (task.n_tokens() - n_own < MIN_TOKENS) {
        return nullptr;
    }
    const auto candidates = entries(scope_of(task.params.prompt_owner, in_slot.lora));

    // one speed for all, or a file from a slow moment would beat one that spares more tokens.
    // until this server has measured its own, the slowest writer's stands in
    double t_spared = t_token;
    if (t_token == 0) {
        for (const entry * saved : candidates) {
            t_spared = std::max(t_spared, saved->t_token);
        }
    }

    const entry * best = nullptr;
    double t_best = 0;
    for (const entry * saved : candidates) {
        const int32_t n_gain = n_usable(saved->prompt, saved->prompt.origin.pos_min, task.tokens) - n_own;
        const double  t_gain = n_gain * t_spared - t_copy(saved->size);
        if (n_gain >= MIN_TOKENS && t_gain > t_best && saved->prompt.n_tokens() <= n_ctx) {
            best   = saved;
            t_best = t_gain;
        }
    }
    return best;
}

bool server_store::load(const entry & saved, server_prompt & prompt, const state_setter & set_state) {
    const fs::path path = saved.path; // set_state may save another prompt, which ends this entry
    // should this file crash the server, the next one does not find it
    const fs::path in_use = fs::path(path).replace_extension(".reading");
    if (!is_ours() || rename(path.c_str(), in_use.c_str()) != 0) {
        return false;
    }
    bool is_set = false;
    try {
        const mapping file(in_use);
        reader in { file.data, file.data + file.size };
        in.take(saved.offset);

        XXH3_state_t sum;
        XXH3_INITSTATE(&sum);
        XXH3_64bits_reset_withSeed(&sum, saved.sum);
        std::vector<std::pair<const uint8_t *, const uint8_t *>> blobs;
        for (const size_t size : saved.blobs) {
            const uint8_t * start = in.take(size);
            for (size_t done = 0; done < size; done += CHUNK, heartbeat++) {
                XXH3_64bits_update(&sum, start + done, std::min(CHUNK, size - done));
            }
            blobs.emplace_back(start, start + size);
        }
        if (in.get<uint64_t>() != XXH3_64bits_digest(&sum)) {
            throw std::runtime_error("its checksum is wrong");
        }

        decltype(prompt.checkpoints) checkpoints;
        auto blob = blobs.begin() + 2;
        for (const auto & place : saved.prompt.checkpoints) {
            auto ckpt = std::make_shared<common_prompt_checkpoint>(*place);
            ckpt->data_tgt .assign(blob[0].first, blob[0].second);
            ckpt->data_dft .assign(blob[1].first, blob[1].second);
            ckpt->data_spec.assign(blob[2].first, blob[2].second);
            checkpoints.push_back(ckpt);
            blob += 3;
        }
        auto tokens = saved.prompt.tokens.clone();
        is_set = set_state(blobs[0].first, saved.blobs[0], blobs[1].first, saved.blobs[1]);
        if (is_set) {
            prompt.tokens      = std::move(tokens);
            prompt.checkpoints = std::move(checkpoints);
        }
    } catch (const std::exception & e) {
        discard(in_use, e.what());
        return false;
    }
    set_time(in_use, fs::file_time_type::clock::now());
    rename(in_use.c_str(), path.c_str());
    return is_set;
}

bool server_store::save_one(const std::vector<source> & sources, bool is_urgent) {
    const int64_t t_start = ggml_time_us();

    const source * best = nullptr;
    int32_t n_best = 0;
    std::string listed_scope;
    std::vector<const entry *> listed;
    for (const source & state : sources) {
        server_prompt & prompt = *state.prompt;
        const std::string scope = scope_of(prompt.owner, prompt.lora);
        const entry * nearest = nullptr;
        int32_t n_unsaved = prompt.n_tokens();
        if (std::exchange(listed_scope, scope) != scope) {
            listed = entries(scope);
        }
        for (const entry * saved : listed) {
            const bool is_later = saved->prompt.origin.n_asked > prompt.origin.n_asked && prompt.is_continued_by(saved->prompt.tokens);
            const int32_t n_left = is_later ? 0 : prompt.n_tokens() - n_usable(saved->prompt, saved->prompt.origin.pos_min, prompt.tokens);
            if (n_left < n_unsaved) {
                n_unsaved = n_left;
                nearest   = saved;
            }
        }
        // many requests with one long start and short ends would push out all else
        const bool is_near_twin = nearest && 20 * n_unsaved <= prompt.n_tokens() && !nearest->prompt.is_continued_by(prompt.tokens);
        // it is saved in order to be restored, which takes about half as long again
        const bool pays = is_worth(n_unsaved, state.size * 3 / 2);
        if (prompt.n_tokens() < MIN_TOKENS || is_near_twin || !pays) {
            if (!pays && !nearest && prompt.n_tokens() >= MIN_TOKENS) {
                SRV_INF("a prompt of %d tokens is quicker to evaluate again than to save\n", prompt.n_tokens());
            }
            prompt.origin.is_unsaved = false;
            if (nearest && n_unsaved < prompt.n_tokens() / 2) {
                set_time(nearest->path, prompt.origin.t_used);
            }
        } else if (n_unsaved > n_best) {
            best   = &state;
            n_best = n_unsaved;
        }
    }

    const int64_t t_turn = best ? t_saved + int64_t(REST * t_copy(best->size) * 1e6) : 0;
    if (best && (is_urgent || t_start >= t_turn)) {
        // one server writes at a time, so that together they keep to the limit
        descriptor lock(is_ours() ? folder.parent_path() / "lock" : fs::path(), O_RDWR | O_CREAT | O_NOFOLLOW);
        bool is_locked = flock(lock.fd, LOCK_EX | LOCK_NB) == 0;
        while (!is_locked && lock.fd >= 0 && is_urgent && ggml_time_us() < t_start + T_WAIT_LOCK) {
            std::this_thread::sleep_for(std::chrono::milliseconds(5));
            heartbeat++;
            is_locked = flock(lock.fd, LOCK_EX | LOCK_NB) == 0;
        }
        if (!is_locked && lock.fd >= 0) {
            t_next = ggml_time_us() + T_LOOK / 4;
            return !is_urgent;
        }
        best->prompt->origin.is_unsaved = false;
        const int64_t t_write = ggml_time_us();
        try {
            if (!is_locked) {
                throw std::runtime_error("its folder is gone, or cannot be written to");
            }
            if (write(*best)) {
                n_bytes_saved += best->size;
                t_saving      += (ggml_time_us() - t_write) / 1e6;
                SRV_INF("saved a prompt of %d tokens, %.1f MiB, in %.1f ms\n", best->prompt->n_tokens(), best->size / 1048576.0, (ggml_time_us() - t_write) / 1e3);
            }
        } catch (const std::exception & e) {
            if (!std::exchange(has_warned, true)) {
                SRV_WRN("a prompt was not saved: %s\n", e.what());
            }
        }
        t_saved = ggml_time_us();
    }

    const int64_t t_end = ggml_time_us();
    t_next = std::max(t_end + REST * (t_end - t_start), std::min(t_turn, t_end + T_LOOK));
    return best != nullptr;
}

// delete the outdated files and then the oldest, but none that was used later than the new one
bool server_store::make_room(size_t size, fs::file_time_type t_used, const std::vector<fs::path> & outdated) {
    size_t limit = 0;
    std::ifstream(folder / "limit") >> limit;
    if (limit > 0 && size > limit) {
        throw std::runtime_error(string_format("its %zu MiB are more than the limit of %zu MiB", size >> 20, limit >> 20));
    }

    std::vector<std::tuple<fs::file_time_type, size_t, fs::path>> files;
    std::error_code error;
    for (const auto & sibling : fs::directory_iterator(folder.parent_path())) {
        if (sibling.path() != folder && !is_a_store(sibling.path().filename())) {
            continue;
        }
        for (const auto & file : fs::directory_iterator(sibling.path(), error)) {
            const auto extension = file.path().extension();
            const auto time      = file.last_write_time(error);
            const auto n_bytes   = file.file_size(error);
            if (file.path().filename() == PARTIAL) {
                unlink(file.path().c_str()); // since we hold the lock, its writer has died
            } else if (!error && (extension == ".bin" || extension == ".reading")) {
                const bool is_outdated = std::count(outdated.begin(), outdated.end(), file.path());
                files.emplace_back(is_outdated ? fs::file_time_type::min() : time, n_bytes, file.path());
                size += n_bytes;
            }
        }
    }
    std::sort(files.begin(), files.end());

    size_t n_gone = 0;
    for (; size > limit || files.size() - n_gone >= MAX_FILES; n_gone++) {
        if (n_gone == files.size() || std::get<0>(files[n_gone]) > t_used) {
            return false;
        }
        size -= std::get<1>(files[n_gone]);
    }
    for (size_t i = 0; i < n_gone; i++) {
        unlink(std::get<2>(files[i]).c_str());
    }
    return true;
}

bool server_store::write(const source & state) {
    const server_prompt & prompt = *state.prompt;
    const std::string scope = scope_of(prompt.owner, prompt.lora);
    const auto packed = prompt.tokens.serialize();

    std::vector<fs::path> outdated;
    for (const entry * saved : entries(scope)) {
        if (saved->prompt.is_continued_by(prompt.tokens)) {
            outdated.push_back(saved->path);
        }
    }
    const size_t n_bytes = state.size + packed.size() + 128 + 64 * prompt.checkpoints.size();
    if (!make_room(n_bytes, prompt.origin.t_used, outdated)) {
        return false;
    }
    const server_prompt_data * data = state.data();
    if (!data) {
        throw std::runtime_error("its state cannot be read");
    }

    std::vector<std::pair<const uint8_t *, size_t>> blobs;
    const auto add = [&](const auto & blob) { blobs.emplace_back(blob.data(), blob.size()); };
    add(data->main);
    add(data->drft);

    std::string head;
    put<double>   (head, t_token);
    put<int32_t>  (head, prompt.origin.n_asked);
    // a state leaves out what its window has passed
    put<llama_pos>(head, n_swa ? std::max(prompt.origin.pos_min, prompt.tokens.pos_next() - n_swa) : prompt.origin.pos_min);
    put<uint64_t> (head, prompt.checkpoints.size());
    for (const auto & ckpt : prompt.checkpoints) {
        put<int64_t>  (head, ckpt->n_tokens);
        put<llama_pos>(head, ckpt->pos_min);
        put<llama_pos>(head, ckpt->pos_max);
        add(ckpt->data_tgt);
        add(ckpt->data_dft);
        add(ckpt->data_spec);
    }
    for (const auto & blob : blobs) {
        put<uint64_t>(head, blob.second);
    }
    head.append(packed.data(), packed.size());

    const fs::path partial = folder / PARTIAL;
    descriptor file(partial, O_WRONLY | O_CREAT | O_EXCL);
    const auto fail = [&]() {
        const std::runtime_error error(strerror(errno));
        unlink(partial.c_str());
        throw error;
    };
    const auto append = [&](const void * start, size_t size) {
        for (size_t done = 0; done < size; heartbeat++) {
            const ssize_t n = ::write(file.fd, (const char *) start + done, size - done);
            if (n < 0 && errno != EINTR) {
                fail();
            }
            done += std::max<ssize_t>(n, 0);
        }
    };
    if (file.fd < 0) {
        fail();
    }

    const uint64_t start[] = { has_window ? FORMAT_SWA : FORMAT, head.size(), XXH3_64bits(head.data(), head.size()) };
    append(start, sizeof(start));
    append(head.data(), head.size());

    XXH3_state_t sum;
    XXH3_INITSTATE(&sum);
    XXH3_64bits_reset_withSeed(&sum, start[2]);
    for (const auto & [bytes, size] : blobs) {
        for (size_t done = 0; done < size; done += CHUNK) {
            XXH3_64bits_update(&sum, bytes + done, std::min(CHUNK, size - done));
            append(bytes + done, std::min(CHUNK, size - done));
        }
    }
    const uint64_t end = XXH3_64bits_digest(&sum);
    append(&end, sizeof(end));

    set_time(partial, prompt.origin.t_used);
    if (rename(partial.c_str(), (folder / (scope + random_string() + ".bin")).c_str()) != 0) {
        fail();
    }
    for (const auto & path : outdated) {
        unlink(path.c_str());
    }
    // the limit may have been lowered meanwhile
    return make_room(0, fs::file_time_type::max(), {});
}
