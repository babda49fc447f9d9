meshgrad_test_suite(RANKS 1 2 USES nlohmann_json::nlohmann_json)
