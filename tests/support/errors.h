#pragma once

#include <gtest/gtest.h>

#include <string>

#include "meshgrad/runtime/error.h"

namespace meshgrad::test {

template <class Body>
testing::AssertionResult throws(const Body& body, const std::string& words) {
  try {
    body();
  } catch (const Error& error) {
    if (std::string(error.what()).find(words) != std::string::npos) return testing::AssertionSuccess();
    return testing::AssertionFailure() << "the error does not say \"" << words << "\": " << error.what();
  }
  return testing::AssertionFailure() << "no error was thrown";
}

}  // namespace meshgrad::test

// Expects `statement` to throw a meshgrad::Error whose message holds `words`.
#define EXPECT_ERROR(statement, words) EXPECT_TRUE(meshgrad::test::throws([&] { statement; }, words))
