#include "ir/parser.h"

#include "compiler/compile.h"
#include "graph_text.h"

namespace plait::testing {
namespace {

void expect_round_trip(const std::string& text) { EXPECT_EQ(to_string(parse_graph(text)), text); }

std::string error_of(std::string_view text) {
  try {
    parse_graph(text);
  } catch (const std::invalid_argument& error) {
    return error.what();
  }
  return "";
}

const std::string kEveryArgument = R"(%0: f32[4] = input
%1: dtype23[] = input
%5: f32[4], %2: absent[], %3: i64[2] = aten::a.b(%0!, list=(%1, undefined)!2, empty=(), one=undefined, out=new!1)
%6: f32[4] = aten::c(none=None, flags=True, low=$7, high=$8, n=-3, x=1.0, y=-1e-05, z=0.1, i=-inf, j=nan)
%7: f32[4] = aten::d(self=2, text="a \"b\" \\ #\n", dims=[0, -1], no=[], scales=floats[0.5, 2.0], dtype=bf16)
aten::e(other=%7, c=complex(1.0, -2.5), size=local([4, 6], [4{2:1}, _]))
return %5, %7
)";

const std::string kEveryFlag = R"(order @0 = [0, 2, 1, 3]
%0: f32[6, 8] parameter constraint([_, 8{2:2@0}] at 1{2:1@0}) line="C:/a.py:3" = input
%1: f32[6, 8] constraint([3*2{2:1}, 8{2:4,2:2}], data={2:1}, open) = input
%2: f32[6, 8] [6{2:1}, _] at 0{2:4} max{2:2} per_device = aten::exp(%1) pointwise may_fail gathered
%3: f32[] [] sum{2:1} = aten::sum(%2) updates_parameter update microbatch=2 module="a.0" origin=-1 line="a.py:7"
%4: f32[] = plait::exchange(%3, by=all_to_all({2:1}, split_dim=0, concat_dim=1, groups=[[0, 1], [2, 3]])) backward
%5: f32[] = plait::exchange(%3, by=collective_permute({}, sources=[-1, 0]))
%6: f32[] = plait::reshard(%3, by=all_reduce({4:1}, reduction=min, half=scatter))
return
)";

TEST(Parser, ReadsEveryKindOfArgument) { expect_round_trip(kEveryArgument); }

TEST(Parser, ReadsEveryFlagOfValuesAndNodes) { expect_round_trip(kEveryFlag); }

TEST(Parser, GivesArgumentsTheirTypes) {
  const Graph graph = parse_graph(kEveryArgument);
  const Call& first = *graph.nodes[0].call;
  EXPECT_EQ(first.arguments[0], (Argument{"self", Operand{0}, 0}));
  EXPECT_EQ(first.arguments[1], (Argument{"list", Operands{{1}, {-1}}, 2}));
  const Node& second = graph.nodes[1];
  EXPECT_EQ(second.first_scalar, 7);
  EXPECT_EQ(second.call->find("high")->value, Attribute(Lifted{1}));
  EXPECT_EQ(second.call->find("n")->value, Attribute(int64_t{-3}));
  EXPECT_EQ(second.call->find("x")->value, Attribute(1.0));
}

TEST(Parser, NumbersNamedValuesAndSkipsComments) {
  EXPECT_EQ(to_string(parse_graph(
                "\n# recorded\n  %x : f32[ 2 ] = input  # one\n\n%y: f32[2] = aten::exp(%x)\nreturn %y")),
            "%0: f32[2] = input\n%1: f32[2] = aten::exp(%0)\nreturn %1\n");
}

TEST(Parser, SharesACallOnlyBetweenNodesOfEqualTypes) {
  const Graph graph = parse_graph(R"(
    %x: f32[4] = input
    %a: f32[2, 2] = plait::reshape(%x)
    %b: f32[2, 2] = plait::reshape(%x)
    %c: f32[4, 1] = plait::reshape(%x)
    return)");
  EXPECT_EQ(graph.nodes[0].call, graph.nodes[1].call);
  EXPECT_NE(graph.nodes[0].call, graph.nodes[2].call);
}

TEST(Parser, ReadsWhatTheCompilerMakes) {
  const std::string text = to_string(distribute(graph_of(R"(
    %q: f32[1, 2, 8, 4] parameter constraint([_, _, 8{2:1}, _] at 0{2:2}) = input
    %out: f32[1, 2, 8, 4], %lse: f32[1, 2, 8] = plait::attention(query=%q, key=%q, value=%q, is_causal=True)
    %p: f32[1, 2, 8, 4] = aten::_softmax(%out, dim=2, half_to_float=False)
    %moved: f32[1, 2, 8, 4] constraint([_, _, _, _] at 1{2:2}) = plait::constrain(%p)
    return %moved)")));
  EXPECT_NE(text.find("plait::exchange"), std::string::npos);
  expect_round_trip(text);
  EXPECT_NO_THROW(verify(parse_graph(text)));
}

TEST(Parser, SaysWhereTheTextIsWrong) {
  const std::string x = "%x: f32[4] = input\n";
  EXPECT_EQ(error_of("%x: f33[4] = input"), "line 1, column 5: expected a dtype, such as f32.");
  EXPECT_EQ(error_of("%x: f32[4] [8{2:1}] = input"), "line 1, column 12: the sharding does not fit the shape [4].");
  EXPECT_EQ(error_of("%x: f32[4] [4{2:1@0}] = input"), "line 1, column 18: the order is not defined.");
  EXPECT_EQ(error_of("%x: f32[4] [4{0:1}] = input"),
            "line 1, column 15: expected an integer from 1 to 1073741824.");
  EXPECT_EQ(error_of(x), "line 2, column 1: expected 'return'.");
  EXPECT_EQ(error_of(x + x), "line 2, column 1: %x is defined twice.");
  EXPECT_EQ(error_of(x + "%y: f32[4] = f(%y)"), "line 2, column 16: %y is not defined.");
  EXPECT_EQ(error_of(x + "f(%x, %x)"), "line 2, column 7: expected an argument's name.");
  EXPECT_EQ(error_of(x + "f(%x!)"), "line 2, column 3: the node has no result 0.");
  EXPECT_EQ(error_of(x + "f(a=\"b)\n"), "line 2, column 5: the string has no end.");
  EXPECT_EQ(error_of(x + "f(%x) fast"), "line 2, column 7: expected a node's flag or the end of the line.");
  EXPECT_EQ(error_of(x + "return %x\nf()"), "line 3, column 1: expected nothing after 'return'.");
}

TEST(Parser, RefusesEveryTextThatIsCutShort) {
  for (const std::string& text : {kEveryArgument, kEveryFlag}) {
    for (size_t length = 0; length < text.rfind("return"); ++length)
      EXPECT_TRUE(error_of(std::string_view(text).substr(0, length)).starts_with("line ")) << length;
  }
}

}  // namespace
}  // namespace plait::testing
