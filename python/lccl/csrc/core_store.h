// c10d::Store over one of lccl's own: Redis, or the one that a group serves.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <utility>
#include <vector>

#include "errors.h"
#include "interpreter.h"
#include "lccl.h"

namespace lccl {

using Bytes = std::vector<uint8_t>;

inline Bytes toBytes(const void *data, size_t length) {
  const auto *first = static_cast<const uint8_t *>(data);
  return {first, first + length};
}

class CoreStore final : public c10d::Store {
  using Keys = std::vector<std::string>;

  struct Connection {
    ~Connection() {
      if (handle != 0) {
        lccl_store_close(handle);
      }
    }
    lccl_store handle = 0;
  };

  // All that a call to lccl can answer.
  struct Answer {
    std::optional<Bytes> value;
    int64_t sum = 0;
    int flag = 0;

    void take(void *data, size_t length) {
      std::unique_ptr<void, decltype(&std::free)> owned(data, &std::free);
      if (data != nullptr) {
        value = toBytes(data, length);
      }
    }
  };

  using Call = std::function<lccl_status(lccl_store &store, int64_t timeoutMs, Answer &answer)>;

 public:
  CoreStore(const std::string &url, milliseconds timeout) : c10d::Store(timeout), fromUrl_(true) {
    perform({url}, timeout_, [url](lccl_store &store, int64_t limit, Answer &) {
      return lccl_store_open(url.c_str(), 0, limit, &store);
    });
  }

  // A collective. A rank that dies meanwhile may fail it on only some of the others. So that all
  // keep the group, and can shrink it together, that failure is left for the store's first use.
  CoreStore(lccl_group group, milliseconds timeout) : c10d::Store(timeout) {
    try {
      perform({}, timeout_, [group](lccl_store &store, int64_t, Answer &) {
        return lccl_store_create_in_group(group, &store);
      });
    } catch (const c10::DistError &) {
      failure_ = std::current_exception();
    }
  }

  // Whether other jobs may be using the store too.
  bool isShared() const { return fromUrl_; }

  // The caller closes the view, which works for as long as this object lives.
  lccl_store viewForMeeting(const std::string &prefix) const {
    requireCStrings({prefix});
    lccl_store view = 0;
    lccl::check(lccl_store_create_for_meeting(connection_->handle, prefix.c_str(), &view));
    return view;
  }

  // The client is safe for threads, so a clone shares it.
  c10::intrusive_ptr<c10d::Store> clone() override { return c10::make_intrusive<CoreStore>(*this); }

  void set(const std::string &key, const Bytes &value) override {
    perform({key}, timeout_, [key, value](lccl_store store, int64_t limit, Answer &) {
      return lccl_store_set(store, key.c_str(), value.data(), value.size(), limit);
    });
  }

  // torch's default is built on compareSet, and takes an equal value of another's for its own.
  void append(const std::string &key, const Bytes &value) override {
    perform({key}, timeout_, [key, value](lccl_store store, int64_t limit, Answer &) {
      return lccl_store_append(store, key.c_str(), value.data(), value.size(), limit);
    });
  }

  // torch's default does not compare the lengths, and reads past the end of `values`.
  void multiSet(const Keys &keys, const std::vector<Bytes> &values) override {
    if (keys.size() != values.size()) {
      fail<c10::ValueError>("multi_set has ", keys.size(), " keys but ", values.size(), " values");
    }
    requireCStrings(keys);
    c10d::Store::multiSet(keys, values);
  }

  bool hasExtendedApi() const override { return true; }

  Bytes get(const std::string &key) override {
    auto call = [key](lccl_store store, int64_t limit, Answer &answer) {
      void *data = nullptr;
      size_t length = 0;
      lccl_status status = lccl_store_get(store, key.c_str(), limit, &data, &length);
      answer.take(data, length);
      return status;
    };
    return perform({key}, timeout_, call).value.value_or(Bytes());
  }

  // Like torch's stores, answers with `expected` for a key that stays absent.
  Bytes compareSet(const std::string &key, const Bytes &expected, const Bytes &desired) override {
    auto call = [key, expected, desired](lccl_store store, int64_t limit, Answer &answer) {
      void *data = nullptr;
      size_t length = 0;
      lccl_status status =
          lccl_store_compare_set(store, key.c_str(), expected.data(), expected.size(),
                                 desired.data(), desired.size(), limit, &data, &length);
      answer.take(data, length);
      return status;
    };
    return perform({key}, timeout_, call).value.value_or(expected);
  }

  int64_t add(const std::string &key, int64_t delta) override {
    auto call = [key, delta](lccl_store store, int64_t limit, Answer &answer) {
      return lccl_store_add(store, key.c_str(), delta, limit, &answer.sum);
    };
    return perform({key}, timeout_, call).sum;
  }

  bool deleteKey(const std::string &key) override {
    auto call = [key](lccl_store store, int64_t limit, Answer &answer) {
      return lccl_store_delete(store, key.c_str(), limit, &answer.flag);
    };
    return perform({key}, timeout_, call).flag != 0;
  }

  bool check(const Keys &keys) override {
    auto call = [keys](lccl_store store, int64_t limit, Answer &answer) {
      return lccl_store_check(store, pointers(keys).data(), keys.size(), limit, &answer.flag);
    };
    return perform(keys, timeout_, call).flag != 0;
  }

  void wait(const Keys &keys) override { wait(keys, timeout_); }

  void wait(const Keys &keys, const milliseconds &timeout) override {
    perform(keys, timeout, [keys](lccl_store store, int64_t limit, Answer &) {
      return lccl_store_wait(store, pointers(keys).data(), keys.size(), limit);
    });
  }

  int64_t getNumKeys() override {
    fail<c10::NotImplementedError>("this store cannot count its keys");
  }

 private:
  static void requireCStrings(const Keys &texts) {
    for (const std::string &text : texts) {
      if (text.find('\0') != std::string::npos) {
        fail<c10::ValueError>("a store's URL and keys cannot contain a NUL character");
      }
    }
  }

  static std::vector<const char *> pointers(const Keys &keys) {
    std::vector<const char *> result;
    for (const std::string &key : keys) {
      result.push_back(key.c_str());
    }
    return result;
  }

  // Any call can hang on a silent server, and a second try of add might add twice.
  // `texts` are what `call` gives lccl as C strings.
  Answer perform(const Keys &texts, milliseconds timeout, Call call) {
    requireCStrings(texts);
    if (failure_) {
      std::rethrow_exception(failure_);
    }
    int64_t limit = timeout == kNoTimeout ? LCCL_FOREVER : std::max<int64_t>(timeout.count(), 1);
    return runInterruptibly([connection = connection_, limit, call = std::move(call)] {
      Answer answer;
      lccl_status status = call(connection->handle, limit, answer);
      bool ofTheCall =
          status == LCCL_OK || status == LCCL_ERROR_INVALID || status == LCCL_ERROR_FORKED;
      lccl::check(ofTheCall ? status : LCCL_ERROR_STORE);
      return answer;
    });
  }

  const std::shared_ptr<Connection> connection_ = std::make_shared<Connection>();
  const bool fromUrl_ = false;
  std::exception_ptr failure_;
};

}  // namespace lccl
