# One library for each SDK generation. They differ only in api.cpp.
OUT ?= ../../build/standin
TUNING ?= -march=native
FLAGS = -std=c++20 -O3 -fopenmp-simd -fPIC -pthread -fvisibility=hidden -Wall -Wextra -Werror $(TUNING)
OBJECTS = $(addprefix $(OUT)/,context.o controls.o hardware.o memory.o product.o)
HEADERS = $(wildcard *.h)

.SECONDARY:

$(OUT)/librknnrt-%.so: $(OUT)/api-%.o $(OBJECTS)
	$(CXX) $(FLAGS) -shared $^ -o $@

$(OUT)/api-%.o: api.cpp $(HEADERS)
	$(CXX) $(FLAGS) -DSDK=$(subst .,,$*) -c $< -o $@

$(OUT)/%.o: %.cpp $(HEADERS)
	$(CXX) $(FLAGS) -c $< -o $@
